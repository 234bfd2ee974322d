"""The double of Primus-Turbo's JAX package. Its kernels have no lowering until `initialize`."""


def initialize():
    from jax.interpreters import mlir

    from .primitive.grouped_gemm.grouped_gemm import LOWERINGS

    for primitive, lowering in LOWERINGS.items():
        mlir.register_lowering(primitive, lowering)
