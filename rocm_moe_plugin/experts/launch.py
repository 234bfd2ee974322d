"""Launch settings for the Triton experts: a small rule on the device and sizes. Needs no torch.

NVIDIA's rule is fitted to sweeps on Hopper. AMD's is reasoned from wave size, CU count and the
compiled kernels' registers and LDS (docs/kernels.md), and has not been timed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..formats.spec import BLOCK, BLOCK_FP8, FLYDSL, PLAIN, WeightFormat, blocks
from ..kernels.launch import (
    MAX_COUNTERS,
    MAX_SPLITS,
    Launch,
    four_bit_launch,
    gains_from_long_steps,
)
from ..runtime.device import Device

CHUNK_ELEMENTS = 1 << 29  # of the largest intermediate, which is 1 GiB of bf16
LARGEST_BUCKET = 8192
DECODE_TOKENS = 64
GEMV_TOKENS = 4
EP_SEARCH_PICKS = 64  # a search starts programs for every pick, and most are other ranks'
GEMV_WEIGHTS_PER_CU = 1_400_000  # past this, tiles amortise their search, and stream faster
DEEPEST_STEP = 1024  # four-bit weights of a row that a GEMV has in flight
LINE_ROWS = 8  # of a shuffled weight, whose 16-byte pieces share a 128-byte cache line


@dataclass(frozen=True)
class ExpertsLaunch:
    """The two GEMMs share `block_m`. `gate_up.splits` is along K for each half; 0 is for none."""

    gate_up: Launch
    down: Launch
    search: int = 0  # up to this many picks, each program finds its own tile, with no sort
    run: int = 1  # column tiles that a program of `down` makes
    gemv: bool = False  # run `gate_up_gemv` and `down_gemv`, with tiles from `gemv_settings`

    def tiles(self, picks: int, experts: int) -> int:
        return picks if self.search else picks // self.down.block_m + experts

    def column_blocks(self, width: int) -> int:
        """Return the `gate_up` programs that a tile takes, split-K apart."""
        return math.ceil(width / self.gate_up.block_n)


def bucket(tokens: int) -> int:
    """Round up to a power of two. Settings depend only on that, so few kernels are compiled."""
    return min(1 << (tokens - 1).bit_length(), LARGEST_BUCKET)


def chunk_tokens(hidden: int, width: int, top_k: int) -> int:
    """Return how many tokens are done at a time, which bounds the workspace."""
    return max(1, CHUNK_ELEMENTS // (top_k * max(hidden, width)))


def launch_settings(
    device: Device,
    tokens: int,
    experts: int,
    all_experts: int,
    hidden: int,
    width: int,
    top_k: int,
    spec: WeightFormat = BLOCK_FP8,
    w2_spec: WeightFormat | None = None,
    layout: str = PLAIN,
) -> ExpertsLaunch:
    """Return the launch for a bucket of `tokens`, on a rank with `experts` of `all_experts`."""
    specs = spec, w2_spec or spec
    has_gemv = device.is_nvidia or (device.is_cdna and not spec.quantizes_inputs)
    if (
        has_gemv
        and experts == all_experts
        and suits_gemv(device, tokens, hidden, width, top_k, spec)
    ):
        return gemv_settings(device, tokens, hidden, width, top_k, *specs, layout)
    tiles = tile_settings(device, tokens, experts, all_experts, hidden, width, top_k, *specs)
    if device.is_nvidia and spec.is_packed and layout != PLAIN and tiles.gate_up.block_m == 8:
        # The pipeline would copy each 16-byte piece on its own, so load straight to registers.
        direct = replace(tiles.gate_up, stages=1, block_k=512 if layout == FLYDSL else 256)
        tiles = replace(tiles, gate_up=direct)
    return _with_paired_rows(device, layout, tiles)


def suits_gemv(
    device: Device, tokens: int, hidden: int, width: int, top_k: int, spec: WeightFormat
) -> bool:
    """Return whether a batch has so few tiles that they would split K many ways to fill the GPU."""
    if spec.bits == 16 or not (spec.is_packed or can_quantize_in_loop(spec)):
        return tokens == 1  # the GEMV multiplies each small scale group apart
    weights = tokens * top_k * 3 * hidden * width
    is_small = tokens == 1 or weights <= GEMV_WEIGHTS_PER_CU * device.compute_units
    return tokens <= GEMV_TOKENS and is_small


def _with_paired_rows(device: Device, layout: str, launch: ExpertsLaunch) -> ExpertsLaunch:
    """Return the launch with 32 rows or more to a wave, if a lane loads two rows at once."""
    if layout != FLYDSL or device.is_nvidia:  # whose lanes have two rows of every 16
        return launch

    def paired(tile: Launch) -> Launch:
        tile = replace(tile, warps=min(tile.warps, tile.block_n // 32))
        return replace(tile, block_k=256, stages=2) if tile.block_k == 512 else tile  # or it spills

    return replace(launch, gate_up=paired(launch.gate_up), down=paired(launch.down))


def tile_settings(
    device: Device,
    tokens: int,
    experts: int,
    all_experts: int,
    hidden: int,
    width: int,
    top_k: int,
    spec: WeightFormat,
    w2_spec: WeightFormat,
) -> ExpertsLaunch:
    """Return the launch that groups each expert's picks into tiles."""
    picks = tokens * top_k
    rows = picks / all_experts  # to an expert, on average
    busy = math.ceil(experts * (1 - (1 - 1 / all_experts) ** picks))
    search = search_length(picks) if picks <= EP_SEARCH_PICKS or 4 * experts > all_experts else 0
    if spec.bits == w2_spec.bits != 8:
        search = search if tokens <= DECODE_TOKENS and picks <= 512 else 0
        sizes = picks, experts, busy, rows, hidden, width, search
        return (
            _four_bit(device, w2_spec, *sizes) if spec.is_packed else _sixteen_bit(device, *sizes)
        )

    search = search if picks <= 320 and rows <= 4 else 0
    columns = blocks(width)
    if device.is_nvidia:
        gate_up, down = _nvidia(device, rows, bool(search), busy * columns)
        if spec.size_step > 1:  # with scales for each row and group, it spills on the right
            gate_up, down = replace(gate_up, weight_left=True), replace(down, weight_left=True)
        if gate_up.block_m <= 16 and not can_quantize_in_loop(spec):
            gate_up = replace(gate_up, stages=4)  # small scale blocks make several loads a step
        elif gate_up.block_m == 16 and (spec != BLOCK_FP8 or width % BLOCK):
            gate_up = replace(gate_up, stages=3)  # `rowscale_tile` gains more from occupancy
    elif device.is_amd:
        gate_up = down = _amd(device, rows)
        if device.is_cdna and down.block_m == 16:
            gate_up, down = _cdna_decode(device, down, bool(search), hidden, width, spec, w2_spec)
    else:  # the interpreter's time goes by steps, not by their size
        down = Launch(16 if search else 64, BLOCK)
        gate_up = replace(down, quantizes=bool(search))

    if folds := rows <= 4 and spec == w2_spec and _folds_groups(device, spec):
        gate_up = down = Launch(8, BLOCK, stages=3 if device.is_nvidia else 2, weight_left=True)
    if not can_quantize_in_loop(spec):
        gate_up = replace(gate_up, quantizes=False)
    # Beside another format, a step of 16-bit weights takes as many bytes as one of FP8.
    gate_up = replace(gate_up, block_k=64) if spec.bits == 16 else gate_up
    down = replace(down, block_k=64) if w2_spec.bits == 16 else down

    # Only NVIDIA's compiler flattens a run's loops. It pays on tall tiles of few steps, if many.
    spare = busy * math.ceil(rows / down.block_m) * (hidden // BLOCK) // (8 * device.compute_units)
    run = max(1, min(down.block_m // 8, 32 // columns, spare)) if device.is_nvidia else 1
    launch = ExpertsLaunch(replace(gate_up, splits=0), down, search, _round_down(run))
    if gate_up.block_m > 16 or launch.tiles(picks, experts) * columns > MAX_COUNTERS:
        return launch

    # A few busy tiles leave most of the GPU idle, unless K is split.
    most = hidden // max(3 * BLOCK, gate_up.block_k)
    most = min(most, MAX_SPLITS // 2)  # the last to arrive holds both halves' parts
    splits = 2 * device.compute_units // (busy * columns)
    waves = busy * columns * max(2 * splits, 1) / (3 * device.compute_units)
    if device.is_nvidia and folds:  # all at once, or else with no last wave of a few long programs
        per_unit = busy * columns / device.compute_units
        splits = int(1.5 / per_unit) or int(4 < per_unit < 6)
    elif device.is_nvidia and gate_up.stages == 3 and 1.1 < waves < 1.5 and splits <= 1:
        splits = 2 * splits + 1  # or a few long programs would run after all the others
    splits = min(splits, most)
    return replace(launch, gate_up=replace(launch.gate_up, splits=splits))


def _folds_groups(device: Device, spec: WeightFormat) -> bool:
    """Return whether `mxfp8_tile` folds the scale groups of 8 tokens, which gfx950 need not."""
    is_native = device.has_fp8_matmul(device.fp8) and (device.is_nvidia or device.arch == "gfx942")
    return spec.loop == "mxfp8" and is_native


def gemv_settings(
    device: Device,
    tokens: int,
    hidden: int,
    width: int,
    top_k: int,
    w13: WeightFormat,
    w2: WeightFormat,
    layout: str = PLAIN,
) -> ExpertsLaunch:
    """Return the launch that gives each pick programs of its own, which suits a few tokens."""
    gate_up = gate_up_tile(device, tokens, hidden, w13, layout)
    down = down_tile(device, tokens, hidden, width, top_k, w2)
    if w13.shuffles_scales(layout):
        gate_up = _with_whole_lines(gate_up, 2 * gate_up.splits)
        down = _with_whole_lines(down, top_k)
    return _with_paired_rows(device, layout, ExpertsLaunch(gate_up, down, gemv=True))


def _with_whole_lines(tile: Launch, rows_each: int) -> Launch:
    """Return a GEMV tile that is tall enough to use all of each cache line that it loads."""
    block_n = max(tile.block_n, 1 << (LINE_ROWS * rows_each - 1).bit_length())
    return replace(tile, block_n=block_n, warps=min(tile.warps * block_n // tile.block_n, 8))


def search_length(picks: int) -> int:
    """Return the shortest `search` that covers so many picks."""
    return max(16, 1 << (picks - 1).bit_length())


def can_quantize_in_loop(spec: WeightFormat) -> bool:
    """Return whether a step of the format's K loop holds the 128 values of x that share a scale."""
    return spec.quantizes_inputs and spec.group in (None, BLOCK)


def takes_long_steps(spec: WeightFormat, n: int, k: int) -> bool:
    """Return whether `decode_tile` can read a weight in this format, whose halves have n rows."""
    whole_blocks = spec == BLOCK_FP8 and n % BLOCK == 0
    return k % BLOCK == 0 and (whole_blocks or (spec.quantizes_inputs and spec.group is None))


def _round_down(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _four_bit(
    device: Device,
    spec: WeightFormat,
    picks: int,
    experts: int,
    busy: int,
    rows: float,
    hidden: int,
    width: int,
    search: int,
) -> ExpertsLaunch:
    block_m = 16 if rows <= 10 or search else 32 if rows <= 32 else 64
    gate_up, down = (four_bit_launch(device, block_m, k) for k in (hidden, width))
    waves = 16 * device.compute_units  # that keep the GPU busy
    if device.is_nvidia and rows <= 6:  # 8 tokens select mma.sync, which overlaps with decoding
        gate_up = down = Launch(8, 128, stages=3, weight_left=True, block_k=256)
        if width > 512 and busy * hidden < waves * 32:
            down = replace(down, block_n=64, warps=2)
        elif "zero" not in spec.parts:  # as on CDNA: to registers, while other workgroups multiply
            down = replace(down, stages=1, block_k=128 if width < 512 and width % 256 else 256)
        elif width <= 512:
            down = replace(down, warps=2, block_k=128)
        if width < 512 and width % 128:
            gate_up = replace(gate_up, block_n=64, warps=2)
    steps = math.ceil(width / down.block_k)
    tiles = busy * math.ceil(rows / down.block_m) * math.ceil(hidden / down.block_n)
    run = min(
        max(down.block_m // 4, 2), 8 // steps * down.block_m // 8, tiles * down.warps // (2 * waves)
    )
    run = _round_down(max(run, 1)) if device.is_nvidia else 1
    launch = ExpertsLaunch(replace(gate_up, splits=0), down, search, run)
    return _split_to_fill(device, launch, picks, experts, busy, hidden, width)


def _sixteen_bit(
    device: Device,
    picks: int,
    experts: int,
    busy: int,
    rows: float,
    hidden: int,
    width: int,
    search: int,
) -> ExpertsLaunch:
    block_m = 16 if rows <= 10 or search else 32 if rows <= 24 else 64 if rows <= 96 else 128
    gate_up, down = (_sixteen_bit_tile(device, block_m, k) for k in (hidden, width))
    # As with FP8, only NVIDIA's compiler gains from a run of short K loops.
    spare = (
        busy * math.ceil(rows / block_m) * (hidden // down.block_n) // (8 * device.compute_units)
    )
    run = max(1, min(16 // down.steps(width), spare, 8)) if device.is_nvidia else 1
    launch = ExpertsLaunch(replace(gate_up, splits=0), down, search, _round_down(run))
    return _split_to_fill(device, launch, picks, experts, busy, hidden, width)


def _sixteen_bit_tile(device: Device, block_m: int, k: int) -> Launch:
    if not device.is_gpu:  # the interpreter's time goes by steps, not by their size
        return Launch(min(block_m, 64), 128, block_k=256)
    stages = 2 if device.is_amd else 4 if device.facts.has_large_shared_memory else 3
    if device.is_rdna and block_m == 128:  # a Radeon's caches hold few experts: read each once
        return Launch(128, 128, warps=16, block_k=64)
    if device.is_amd and not device.is_cdna:  # RDNA 3 holds each operand twice
        return Launch(min(block_m, 64), 64, weight_left=block_m == 16, block_k=64)
    if block_m <= 32:
        return Launch(block_m, 64, stages=stages, weight_left=True, block_k=64 if k % 128 else 128)
    return Launch(block_m, 128, warps=block_m // 16, stages=stages, block_k=64)


def _split_to_fill(
    device: Device,
    launch: ExpertsLaunch,
    picks: int,
    experts: int,
    busy: int,
    hidden: int,
    width: int,
) -> ExpertsLaunch:
    """Return the launch with gate_up's K split, evenly if it can be, until the GPU is busy."""
    gate_up, columns, waves = launch.gate_up, launch.column_blocks(width), 16 * device.compute_units
    if gate_up.block_m > 16 or launch.tiles(picks, experts) * columns > MAX_COUNTERS:
        return launch
    most = min(hidden // gate_up.block_k // 2, MAX_SPLITS // 2)
    wanted = waves / (busy * columns * gate_up.warps)
    if device.is_nvidia and gate_up.block_m == 8:  # each half is a program, and 16 warps fill an SM
        wanted = max(wanted / 2, 1)
    splits = min(round(wanted), most)
    even = (
        n for n in range(splits, 0, -1) if gate_up.steps(hidden) % n == 0 and 3 * n >= 2 * splits
    )
    splits = next(even, splits)
    return replace(launch, gate_up=replace(gate_up, splits=splits))


def _nvidia(device: Device, rows: float, search: bool, programs: int) -> tuple[Launch, Launch]:
    if search and programs <= 3 * device.compute_units:  # all at once
        tile = Launch(8 if rows <= 2 else 16, BLOCK, stages=3, weight_left=True)
        return replace(tile, quantizes=True), tile
    block_m = 16 if rows <= 8 else 32 if rows <= 16 else 64
    tile = Launch(block_m, BLOCK, stages=3, weight_left=block_m < 64)
    fills_one_wave = block_m == 16 and 2 < programs / device.compute_units <= 3
    if fills_one_wave or not device.facts.has_large_shared_memory:
        return tile, tile
    # Two deep pipelines to an SM: a last wave of few programs then still fills the memory bus.
    deep = replace(tile, stages=6 if block_m == 16 else 4)
    return deep, deep if block_m == 64 else tile


def _cdna_decode(
    device: Device,
    tile: Launch,
    search: bool,
    hidden: int,
    width: int,
    w13: WeightFormat,
    w2: WeightFormat,
) -> tuple[Launch, Launch]:
    """Return the tiles of `gate_up` and `down`, with long steps where the format takes them."""
    gate_up = down = tile
    if takes_long_steps(w13, width, hidden) and gains_from_long_steps(device, quantizes=search):
        # With no sort, `gate_up` quantises, which folding makes cheap.
        block_m = 8 if search else 16
        gate_up = replace(tile, block_m=block_m, stages=1, quantizes=search, block_k=256)
        down = replace(tile, block_m=block_m)
    if takes_long_steps(w2, BLOCK, width) and gains_from_long_steps(device, quantizes=False):
        down = replace(down, stages=1, block_k=256)
    return gate_up, down


def _amd(device: Device, rows: float) -> Launch:
    block_m = 16 if rows <= 8 else 32 if rows <= 24 else 64
    native = device.has_fp8_matmul(device.fp8)
    if device.is_cdna and native:
        return Launch(block_m, BLOCK, warps=8 if block_m == 64 else 4)
    if device.is_cdna or native:  # each wave on its own 16 rows of the weight
        return Launch(block_m, BLOCK, warps=8)
    # RDNA 3 holds each fp16 operand twice, so a wave has registers for only 16 x 16.
    if block_m == 16:  # it spills with the weight on the right, or with the next step's loads
        return Launch(16, BLOCK, warps=8, stages=1 if device.is_rdna else 2, weight_left=True)
    return Launch(32, BLOCK, warps=16)


def chunk_counts(k: int, spec: WeightFormat, most: int) -> list[int]:
    """Return the numbers of equal chunks, up to `most`, that cut no scale group or load of K."""
    unit = BLOCK if spec.quantizes_inputs else max(spec.group or 0, 32)
    return [count for count in range(1, most + 1) if count == 1 or k % (count * unit) == 0]


def gemv_columns(tile: Launch, rows_each: int, spec: WeightFormat, layout: str = PLAIN) -> int:
    """Return how many outputs a tile makes. Four-bit scales are best loaded four rows at a time."""
    columns = tile.block_n // rows_each
    if spec.shuffles_scales(layout):  # in "flydsl", two rows share a load
        return columns - columns % (LINE_ROWS if columns > LINE_ROWS else min(columns, 2))
    return columns - columns % 4 if spec.is_packed and columns > 4 else columns


def gate_up_tile(
    device: Device, tokens: int, hidden: int, spec: WeightFormat, layout: str = PLAIN
) -> Launch:
    """Return the tile of `gate_up_gemv`. Its `splits` are the chunks of K."""
    most = 16 if device.is_amd else 8
    if device.is_cdna and spec.is_packed:  # a chunk is about two cache lines, or more
        most = min(max(hidden // 480, 1), most)
    counts = chunk_counts(hidden, spec, most)
    if spec.shuffles_scales(layout):  # whole steps, so that no load is masked
        counts = [count for count in counts if count == 1 or hidden % (count * BLOCK) == 0]
    chunks, length = counts[-1], hidden // counts[-1]
    tile = _tile(device, chunks, length, spec, splits=chunks)
    if not (spec.is_packed and (deep := _in_deep_steps(device, tile, length))):
        return tile
    if not device.is_nvidia:
        return deep
    if length > 512:  # a warp has registers for only 16 rows
        return replace(deep, block_n=128, warps=8)
    return replace(deep, block_n=64 if tokens == 1 else 128)


def down_tile(
    device: Device,
    tokens: int,
    hidden: int,
    width: int,
    top_k: int,
    spec: WeightFormat,
) -> Launch:
    """Return the tile of `down_gemv`."""
    tile = _tile(device, top_k, width, spec)
    is_short = can_quantize_in_loop(spec) and width <= (384 if tokens == 1 else 256)
    if (spec.is_packed or is_short) and (deep := _in_deep_steps(device, tile, width)):
        if device.is_nvidia and tile.block_m == 8 and (tokens == 1 or width > 512):
            return replace(deep, block_n=64)
        return replace(deep, warps=8) if device.is_nvidia and not spec.is_packed else deep
    if device.is_gpu and tokens * top_k * hidden < 2 * device.compute_units * tile.block_n:
        tile = replace(tile, block_n=64)
    # A stage that a short K never fills only takes LDS. With many programs, they overlap instead.
    return replace(tile, stages=max(min(tile.stages, tile.steps(width) - (tokens > 4)), 1))


def _in_deep_steps(device: Device, tile: Launch, k: int) -> Launch | None:
    """Return a GEMV tile that loads its rows at once, by lane, or None if the GPU does not."""
    steps = math.ceil(k / DEEPEST_STEP)
    block_k = math.ceil(k / steps / BLOCK) * BLOCK
    has_registers = device.is_nvidia or (device.is_cdna and k <= DEEPEST_STEP // 2)
    return replace(tile, stages=1, block_k=block_k) if has_registers else None


def _tile(device: Device, terms: int, k: int, spec: WeightFormat, splits: int = 1) -> Launch:
    block_m = max(8 if device.is_nvidia else 16, 1 << (terms - 1).bit_length())
    block_k = 256 if spec.is_packed and k % 256 == 0 else BLOCK
    if not device.is_gpu:  # the interpreter's time depends on the number of programs
        return Launch(block_m, 1024, splits, weight_left=True, quantizes=True, block_k=block_k)
    block_n = 128 if device.is_nvidia or (device.is_cdna and spec.quantizes_inputs) else 64
    if spec.bits == 16:  # as many bytes as a step of FP8, at most
        block_n, block_k = 64, 64 if k % 128 else 128
    stages = 3 if device.is_nvidia else 2
    if device.is_rdna and spec.quantizes_inputs and not device.has_fp8_matmul(device.fp8):
        stages = 1  # widened operands leave no registers for the next step's loads
    return Launch(block_m, block_n, splits, 4, stages, True, quantizes=True, block_k=block_k)
