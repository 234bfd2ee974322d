"""Each kernel gives a result and a workspace, both unmarked under shard_map."""

from functools import partial

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .... import Fault, calls, checked_groups


def _compute(kind, shape, num_cu, a, b, lengths, offsets):
    a, b, offsets = np.asarray(a), np.asarray(b, np.float32), np.asarray(offsets, np.int64)
    if not np.array_equal(np.diff(offsets), lengths):
        raise Fault("the lengths must agree with the offsets")
    calls.append((kind, num_cu))
    result = np.full(shape, np.nan, np.float32)  # rows past the groups are not written
    for group, rows in enumerate(checked_groups(offsets, len(lengths), len(a))):
        left = a[rows].astype(np.float32)
        if kind == "variable_k":
            result[group] = left.T @ b[rows]
        else:
            result[rows] = left @ (b[group].T if kind == "transposed" else b[group])
    return result.astype(a.dtype)


def _results(variable_k, a, b, lengths, offsets, *, transA, transB, num_cu):
    if transA != variable_k or (transA and transB) or not isinstance(num_cu, int):
        raise Fault(f"transA={transA}, transB={transB}, num_cu={num_cu}")
    if variable_k:
        shape = *lengths.shape, a.shape[1], b.shape[1]
    else:
        shape = a.shape[0], b.shape[1 if transB else 2]
    return jax.core.ShapedArray(shape, a.dtype), jax.core.ShapedArray((64,), np.uint8)


def _lowering(context, *operands, transA, transB, num_cu):
    (a, _, *indices), shape = context.avals_in, context.avals_out[0].shape
    if any(each.dtype != np.int64 for each in indices):
        raise Fault("group_lens and group_offs must be int64")
    if not transA and a.shape[1] % 64:
        raise Fault("the last step along K is not masked")
    kind = "variable_k" if transA else "transposed" if transB else "plain"

    def run(a, b, *indices):
        result, narrowed = jax.ShapeDtypeStruct(shape, a.dtype), (i.astype("i4") for i in indices)
        y = jax.pure_callback(partial(_compute, kind, shape, num_cu), result, a, b, *narrowed)
        return y, jax.numpy.zeros(64, np.uint8)

    return mlir.lower_fun(run)(context, *operands)


def _kernel(name, variable_k):
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(partial(_results, variable_k))
    return primitive


ck_grouped_gemm_p = _kernel("ck_grouped_gemm", False)
ck_grouped_gemm_variable_k_p = _kernel("ck_grouped_gemm_variable_k", True)
LOWERINGS = dict.fromkeys([ck_grouped_gemm_p, ck_grouped_gemm_variable_k_p], _lowering)
