"""Speed-ups for Triton's interpreter, and a type that Triton 3.6's lacks. No result changes."""

import dataclasses
import functools
import operator
import os


@functools.cache
def quicken():
    if not os.environ.get("TRITON_INTERPRET"):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    tl.float8e4b8.to_ir = lambda builder: builder.get_fp8e4b8_ty()  # for tests that pretend gfx942
    _patch_language_once(interpreter)
    _remember_numpy_types(interpreter)
    _remember_shapes(tl)
    # It repeats each integer operation in 64 bits, for an assertion that it then does not make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once(interpreter):
    """Patch `triton.language` once for each module and launch, not on every call of a helper."""
    redirect, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ in done:
            return None  # only a launch keeps the result, to undo it
        done.add(function.__module__)
        return redirect(function)

    def launch_afresh(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, launch_afresh


def _remember_numpy_types(interpreter):
    """The interpreter builds its table of types anew for each look-up."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered


def _remember_shapes(tl):
    """Every operation wraps each size of its result's shape anew, for the type and the tensor."""
    new_type, new_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in types:
            new_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
