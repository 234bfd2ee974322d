"""The records of GPUs and their architectures."""

import pytest

from rocm_moe_plugin.runtime.device import E4M3FN, E4M3FNUZ, Device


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
    ("archs", "wave_size", "has_mfma", "multiplied", "shared_memory_kib"),
    [
        ("gfx906", 64, False, None, 64),
        ("gfx908 gfx90a", 64, True, None, 64),
        ("gfx942", 64, True, E4M3FNUZ, 64),
        ("gfx950", 64, True, E4M3FN, 160),
        ("gfx1010 gfx1030 gfx1036 gfx1100 gfx1103 gfx1151 gfx1154", 32, False, None, 64),
        ("gfx1170 gfx1172 gfx1200 gfx1201", 32, False, E4M3FN, 64),
        ("gfx1250 gfx1251", 32, False, E4M3FN, 320),
        ("gfx1250-strict", 32, False, None, 320),
        ("sm_80", 32, False, None, 64),
        ("sm_89 sm_120", 32, False, E4M3FN, 64),
        ("sm_90 sm_100", 32, False, E4M3FN, 227),
    ],
)
def test_each_architectures_facts(archs, wave_size, has_mfma, multiplied, shared_memory_kib):
    for gpu in (Device("", arch, 1) for arch in archs.split()):
        assert (gpu.wave_size, gpu.is_cdna) == (wave_size, has_mfma)
        assert next(filter(gpu.has_fp8_matmul, (E4M3FN, E4M3FNUZ)), None) == multiplied
        assert gpu.facts.shared_memory_kib == shared_memory_kib
