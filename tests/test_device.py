"""The records of GPUs and their architectures."""

import pytest

from rocm_moe_plugin.device import E4M3FN, E4M3FNUZ, Device


@pytest.mark.parametrize(
    ("arch", "compute_units", "xcds"),
    [
        *(("gfx942", 38 * xcds, xcds) for xcds in (8, 6, 4, 2, 1)),  # MI300X, MI300A, partitions
        *(("gfx942", 20 * xcds, xcds) for xcds in (4, 2, 1)),  # MI308X
        ("gfx950", 256, 8),
        ("gfx950", 32, 1),
        ("gfx90a", 110, 1),
        ("sm_90", 132, 1),
    ],
)
def test_xcds_are_counted_in_every_partition_mode(arch, compute_units, xcds):
    assert Device("", arch, compute_units).num_xcds == xcds


@pytest.mark.parametrize(
    ("arch", "wave_size", "multiplied"),
    [
        ("gfx908", 64, None),
        ("gfx90a", 64, None),
        ("gfx942", 64, E4M3FNUZ),
        ("gfx950", 64, E4M3FN),
        ("gfx1100", 32, None),
        ("gfx1201", 32, E4M3FN),
        ("sm_80", 32, None),
        ("sm_89", 32, E4M3FN),
        ("sm_120", 32, E4M3FN),
    ],
)
def test_each_architecture_multiplies_its_own_fp8_or_none(arch, wave_size, multiplied):
    gpu = Device("", arch, 1)
    assert gpu.wave_size == wave_size
    assert next(filter(gpu.has_fp8_matmul, (E4M3FN, E4M3FNUZ)), None) == multiplied
