"""A call's grid and constants, for the launchers of both torch and JAX. Needs neither."""

from __future__ import annotations

from ...kernels.launch import Launch, compiler_options
from ...runtime.device import Device


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Groups:
    """The `count` groups of a call on `m` rows, as every grouped kernel is told of them."""

    def __init__(self, gpu: Device, count: int, m: int, num_cu: int | None) -> None:
        self.gpu, self.count, self.m = gpu, count, m
        self.mean_rows = _cdiv(m, count)
        self.block_g = 1 << count.bit_length()
        self._num_cu = num_cu

    def tiles(self, launch: Launch, n: int) -> int:
        """Return an upper bound: each group, and the rows past them, may end in a partial tile."""
        return min(self.m // launch.block_m + self.count + 1, self.m) * _cdiv(n, launch.block_n)

    def weight_grad_tiles(self, launch: Launch, run: int, n: int, k: int) -> int:
        """Return how many runs of `run` tiles cover the gradient [G, N, K]."""
        return self.count * _cdiv(n, launch.block_n) * _cdiv(k, run * launch.block_k)

    def grid_for(self, tiles: int) -> tuple[tuple[int], int]:
        """Return the grid and the tiles per program, which is persistent under a `num_cu` cap."""
        cap = self._num_cu or tiles
        takes_all = self.gpu.is_gpu and cap >= self.gpu.compute_units > 0
        programs = tiles if takes_all else min(tiles, cap)
        return (programs,), _cdiv(tiles, programs)

    def blocks(self, launch: Launch) -> dict[str, int]:
        sizes = {"BLOCK_M": launch.block_m, "BLOCK_N": launch.block_n, "BLOCK_K": launch.block_k}
        return sizes | {"BLOCK_G": self.block_g}

    def constants(self, launch: Launch) -> dict[str, int]:
        return self.blocks(launch) | compiler_options(self.gpu, launch)


def is_ragged(launch: Launch, n: int, k: int) -> bool:
    """Return whether the product needs masks along N or K."""
    return bool(n % launch.block_n or k % launch.block_k)
