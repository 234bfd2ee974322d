"""What the compiler makes of our kernels for each AMD GPU. Compiled, not run."""

import functools
import math
import re

import pytest
import triton

from benchmarks.amd_compile import RAGGED, SUFFIXES, TARGETS, compile_for
from testing.emulated import ARCHS, package_kernels

MATRIX_INSTRUCTIONS = {  # for FP8 weights, and for bf16 and FP4 ones
    "gfx942": ("v_mfma_f32_16x16x32_fp8_fp8", "v_mfma_f32_16x16x16_bf16"),
    "gfx950": ("v_mfma_f32_16x16x128_f8f6f4", "v_mfma_f32_16x16x32_bf16"),
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k"),
    "gfx1100": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16"),
    "gfx1201": ("v_wmma_f32_16x16x16_fp8_fp8", "v_wmma_f32_16x16x16_bf16"),
}
FP8 = ("blockscale_linear", "gate_up", "down", "grouped_gemm_quantized")
FOUR_BIT = ("gate_up_four_bit", "down_four_bit", "grouped_gemm_quantized_four_bit")
BF16 = ("grouped_gemm", "weight_grad", *FOUR_BIT)
ACQUIRE_RELEASE = "buffer_wbl2 sc1, vmcnt(0), atomic_add, vmcnt(0), buffer_inv sc1"
SPLIT_K_FENCES = {  # only gfx942 and gfx950 have several L2s, and so one to write back
    "gfx942": ACQUIRE_RELEASE,
    "gfx950": ACQUIRE_RELEASE,
    "gfx90a": "atomic_add, vmcnt(0), buffer_wbinvl1_vol",
    "gfx1100": "atomic_add, vmcnt(0), buffer_gl1_inv, buffer_gl0_inv",
    "gfx1201": "atomic_add, global_inv",
}
kernels = functools.cache(compile_for)


def target(arch):
    """One worker compiles each target. All but gfx942 and gfx950 wait for `make test-slow`."""
    slow = [] if arch in ARCHS else [pytest.mark.slow]
    return pytest.param(arch, marks=[pytest.mark.xdist_group(arch), *slow])


# gfx1151 has the same registers and tiles as gfx1100, and its emulated builds may not spill.
pytestmark = pytest.mark.parametrize("arch", [target(a) for a in TARGETS if a != "gfx1151"])


def older_triton_misses(reason):
    is_older = triton.__version__[:3] in ("3.6", "3.7")
    return pytest.mark.xfail(is_older, reason=f"Before Triton 3.8, {reason}", raises=AssertionError)


def variants(arch, names, **settings):
    found = [k for k in kernels(arch) if k["kernel"] in names]
    found = [k for k in found if settings.items() <= k["settings"].items()]
    assert {k["kernel"] for k in found} == set(names)
    return found


def test_every_kernel_fits_its_registers_and_lds(arch):
    assert {
        re.sub("|".join(SUFFIXES.values()), "", k["kernel"]) for k in kernels(arch)
    } == package_kernels()
    assert [k for k in kernels(arch) if k["spills"]] == []
    assert max(k["lds"] for k in kernels(arch)) <= (160 if arch == "gfx950" else 64) * 1024


def test_the_matrix_instruction_is_the_native_one(arch):
    for names, instruction in zip((FP8, BF16), MATRIX_INSTRUCTIONS[arch], strict=True):
        for kernel in variants(arch, names):
            native = instruction.replace("bf16", "f16") if kernel.get("fp16") else instruction
            assert kernel["matrix_instructions"] == [native], kernel


def tile_bytes(kernel):
    """The bytes of the weight, and of the input, that one K step loads."""
    settings = kernel["settings"]
    m, n, k = settings["BLOCK_M"], settings["BLOCK_N"], settings.get("BLOCK_K", 128)
    if kernel["kernel"] in FP8:
        return n * k, m * k * (2 if settings["QUANTIZES"] else 1)
    weight = {"grouped_gemm": 2 * n * k, "weight_grad": 2 * m * n}
    return weight.get(kernel["kernel"], n * k // 2), 2 * m * k


def test_weights_are_loaded_128_bits_at_a_time(arch):
    """Before the first matrix instruction there are enough such loads for a whole weight tile,
    on top of the input's, and nothing but an FP4 scale is loaded by the byte."""
    for kernel in variants(arch, FP8 + BF16):
        a_load = 16 * kernel["settings"]["num_warps"] * TARGETS[arch].wave_size
        weight, x = (size // a_load for size in tile_bytes(kernel))
        x = 0 if arch == "gfx950" else x  # its go straight to LDS
        if kernel["kernel"] in FP8 and not kernel["settings"]["QUANTIZES"]:
            x *= kernel["settings"]["BLOCK_M"] * 128 >= a_load  # x comes a scale block at a time
        assert kernel["loads_of_128_bits"] >= max(weight, 1) + x, kernel
        bytewise = [load for load in kernel["loads"] if re.search(r"byte|(?<!12)8$", load)]
        assert not bytewise or kernel["kernel"] in FOUR_BIT, kernel


def test_shuffled_decode_tiles_bypass_the_lds(arch):
    if not TARGETS[arch].is_cdna:
        pytest.skip("weights stay plain on Radeon")
    decode = [k for k in variants(arch, FP8, SHUFFLED=True) if k["m"] <= 64]
    assert {k["m"] for k in decode} >= {1, 32} and {k["kernel"] for k in decode} == set(FP8)
    for kernel in decode:  # too little to hold a tile of the weight beside the input's
        settings = kernel["settings"]
        assert kernel["lds"] < 128 * (settings["BLOCK_M"] + settings["BLOCK_N"]), kernel


def fp8_decode_builds(arch):
    """Those that stream a long K, for up to 16 tokens."""
    if arch not in ARCHS:
        pytest.skip("the limits are for gfx942 and gfx950")
    found = variants(arch, ("blockscale_linear", "gate_up", "gate_up_gemv"))
    found = [k for k in found if k["m"] <= 16 and k["case"] != "{}x{}".format(*RAGGED)]
    assert len(found) >= 12
    return found


def test_decode_keeps_24_kib_of_weights_in_flight_for_each_cu(arch):
    """Or the whole weight, if it is smaller than that."""
    cus = TARGETS[arch].compute_units
    for kernel in fp8_decode_builds(arch):
        warps = kernel["settings"]["num_warps"]
        resident = min(kernel["settings"]["programs"], cus * 4 * kernel["waves_per_simd"] // warps)
        in_flight = resident * 64 * warps * kernel["weight_bytes_in_flight"]
        assert in_flight >= min(24 * 1024 * cus, kernel.get("weight_bytes", math.inf)), kernel


@older_triton_misses("where the loop quantises, it takes up to 48")
def test_a_decode_step_takes_at_most_40_valu_instructions(arch):
    for kernel in fp8_decode_builds(arch):
        assert 0 < kernel["valu_per_step"] <= 40, kernel


@older_triton_misses("on gfx950, LLVM splits gate_up_gemv's loads and drops the hint")
def test_every_decode_kernel_loads_its_weights_non_temporally(arch):
    unhinted = {k["kernel"] for k in fp8_decode_builds(arch) if not k["non_temporal"]}
    assert not unhinted
    gemvs = "down_gemv", "down_gemv_four_bit", "gate_up_gemv_four_bit", "linear_gemv"
    for kernel in variants(arch, (*FOUR_BIT, *gemvs, "down")):
        ragged = kernel["kernel"] == "down" and kernel["settings"]["WIDTH"] % 128
        if kernel["m"] <= 16 and not ragged:
            assert kernel["non_temporal"], kernel


def test_a_four_bit_gemv_asks_for_its_weights_before_x_passes_through_lds(arch):
    """Or a token would wait for memory twice. The block's GEMV has to route first."""
    if arch not in ARCHS:
        pytest.skip("only gfx942 and gfx950 mark the weights' loads")
    gemvs = variants(arch, ("gate_up_gemv_four_bit", "down_gemv_four_bit"), STAGES=1)
    gemvs = [kernel for kernel in gemvs if kernel["case"] == "experts"]
    assert len({kernel["kernel"] for kernel in gemvs}) == 2
    for kernel in gemvs:
        s = kernel["settings"]
        asked = kernel["weight_loads_before_barrier"] * 1024 * s["num_warps"]
        assert asked >= s["BLOCK_N"] * s["BLOCK_K"] // 2, kernel


def four_bit_loops(arch, **settings):
    """The four-bit builds whose K loop is not unrolled, among which are decode and prefill."""
    found = [k for k in variants(arch, FOUR_BIT, **settings) if k["k_loop"]]
    assert {k["m"] <= 64 for k in found} == {True, False}
    return found


def test_four_bit_weights_are_decoded_in_registers(arch):
    """A step writes no more to LDS than the input's tile, the scales and any zero points."""
    if not TARGETS[arch].is_cdna:
        pytest.skip("Radeons stage them in LDS")
    for kernel in four_bit_loops(arch):
        settings, written = kernel["settings"], 0
        for opcode, count in kernel["k_loop"].items():
            if store := re.match(r"ds_write(2?)\w*?_b(\d+)", opcode):
                written += count * int(store[1] or 1) * int(store[2]) // 8
        weight, x = tile_bytes(kernel)
        small_parts = 1 + kernel.get("zero_points", False)
        least = 0 if arch == "gfx950" else x  # its input may go straight to LDS
        assert least <= written * 64 * settings["num_warps"] <= x + small_parts * weight // 4, (
            kernel
        )
        if arch == "gfx950":  # so may weights, which would take room
            assert kernel["lds"] < settings["STAGES"] * (x + weight // 2), kernel


def test_decode_converts_four_bit_weights_two_to_an_instruction(arch):
    """The limits are VALU instructions for a lane's eight weights, with all else in the K loop.

    At its memory's full speed, an MI355X has time for about 22, and an MI300X for 35.
    """
    if arch not in ARCHS:
        pytest.skip("gfx90a has no such conversions, and Radeons' decoding is tested below")
    loops = [kernel for kernel in four_bit_loops(arch) if kernel["m"] <= 16]
    assert {kernel["settings"]["FORMAT"] for kernel in loops} == {"int4", "mxfp4", "nvfp4"}
    for kernel in loops:
        settings, loop = kernel["settings"], kernel["k_loop"]
        words = settings["BLOCK_N"] * settings["BLOCK_K"] // (8 * 64 * settings["num_warps"])
        pairs = sum(n for name, n in loop.items() if re.match(r"v_cvt_\w*pk_\w+_fp[48]", name))
        valu = sum(n for name, n in loop.items() if re.match("v_(?!mfma)", name))
        assert pairs == 4 * words, kernel
        assert valu <= (22 if arch == "gfx950" else 35) * words, kernel


def test_a_radeon_decodes_four_bit_weights_two_to_an_instruction(arch):
    """The limits are VALU instructions for a lane's eight weights, with all else in the K loop."""
    if not TARGETS[arch].is_rdna:
        pytest.skip("CDNA's decoding is tested above")
    loops = four_bit_loops(arch)
    assert {(k["settings"]["FORMAT"], k.get("fp16", False)) for k in loops} == {
        ("int4", False), ("int4", True), ("mxfp4", False), ("nvfp4", False),
    }  # fmt: skip
    for kernel in loops:
        settings, loop = kernel["settings"], kernel["k_loop"]
        words = settings["BLOCK_N"] * settings["BLOCK_K"] // (8 * 32 * settings["num_warps"])
        if kernel.get("fp16"):
            packed, limit = ["v_pk_add_f16", "v_pk_mul_f16"], 25
        elif settings["FORMAT"] == "int4":
            packed, limit = ["v_pk_add_f16"], 35
        else:
            packed, limit = ["v_pk_ashrrev_i16"], 33
        valu = sum(n for opcode, n in loop.items() if re.match("v_(?!wmma)", opcode))
        assert [loop.get(opcode) for opcode in packed] == [4 * words] * len(packed), kernel
        assert valu <= limit * words, kernel
        assert settings["BLOCK_M"] == 64 or kernel["m"] <= 64, kernel  # or prefill decodes again


@older_triton_misses("one build copies its accumulators in every step")
def test_mxfp4_is_decoded_by_the_hardware_that_can(arch):
    if arch != "gfx950":
        pytest.skip("only gfx950 converts FP4")
    over = {}
    for kernel in four_bit_loops(arch, FORMAT="mxfp4"):
        settings, loop = kernel["settings"], kernel["k_loop"]
        steps = settings["BLOCK_N"] * settings["BLOCK_K"] / (16 * 128 * settings["num_warps"])
        valu = sum(n for opcode, n in loop.items() if re.match("v_(?!mfma)", opcode))
        assert loop["v_cvt_scalef32_pk_bf16_fp4"] == 16 * steps, kernel
        if valu > 50 * steps:  # a step is 16 rows by 128 weights, for one wave
            over[kernel["kernel"], kernel["m"]] = round(valu / steps)
    assert not over


def test_aiters_layouts_go_from_128_bit_loads_to_the_matrix_unit_in_registers(arch):
    if arch != "gfx950":
        pytest.skip("the engines shuffle them only there")
    packed = "gate_up_four_bit", "down_four_bit", "gate_up_gemv_four_bit", "down_gemv_four_bit"
    for kernel in variants(arch, (*packed, "gate_up_mxfp8", "down_mxfp8"), SHUFFLED=True):
        s = kernel["settings"]
        weight, x = s["BLOCK_N"] * s["BLOCK_K"] * s["BITS"] // 8, s["BLOCK_M"] * s["BLOCK_K"]
        assert kernel["loads_of_128_bits"] * 1024 * s["num_warps"] >= weight, kernel
        assert kernel["non_temporal"] == (kernel["m"] <= 16), kernel
        if kernel["kernel"] in packed:  # LDS holds a tile of x for each stage, and nothing else
            assert kernel["lds"] <= 2 * x * min(s["STAGES"], 2), kernel
        else:
            assert kernel["lds"] < weight, kernel
        if s["FORMAT"] == "mxfp4":
            assert kernel["fp4_conversions"] * 64 * s["num_warps"] >= weight, kernel


def test_mxfp8_is_scaled_by_the_matrix_unit_that_can(arch):
    scaled = "v_mfma_scale_f32_16x16x128_f8f6f4"
    instruction = scaled if arch == "gfx950" else MATRIX_INSTRUCTIONS[arch][0]
    for kernel in variants(arch, ("gate_up_mxfp8", "down_mxfp8")):
        assert kernel["matrix_instructions"] == [instruction], kernel


def test_16_bit_experts_load_128_bits_at_a_time_and_decode_bypasses_the_lds(arch):
    for kernel in variants(arch, ("gate_up_dense", "down_dense")):
        settings = kernel["settings"]
        weight = 2 * settings["BLOCK_N"] * settings["BLOCK_K"]
        assert kernel["matrix_instructions"] == [MATRIX_INSTRUCTIONS[arch][1]], kernel
        a_load = 16 * settings["num_warps"] * TARGETS[arch].wave_size
        assert kernel["loads_of_128_bits"] * a_load >= weight, kernel
        if TARGETS[arch].is_cdna and kernel["m"] <= 16:
            assert kernel["lds"] < weight, kernel
            assert kernel["non_temporal"] or arch not in ARCHS, kernel  # gfx90a has no such hint


def test_split_k_stores_are_waited_for_then_released_and_acquired(arch):
    for name, unsplit in ("blockscale_linear", 1), ("gate_up", 0):
        split = [k for k in variants(arch, [name]) if k["settings"]["SPLITS"] > unsplit]
        assert split and all(k["waits_for_stores"] for k in split)
        for kernel in split:
            assert SPLIT_K_FENCES[arch] in ", ".join(kernel["fences"]), kernel


def test_every_barrier_follows_a_wait_for_lds(arch):
    assert [k for k in kernels(arch) if k["unwaited_barriers"]] == []
    assert [k for k in kernels(arch) if not k["linted_by_check"]] == [], "use @jit_kernel"
