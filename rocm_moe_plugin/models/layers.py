"""A layer's linears, under the engine's names, and their (N, K) on one tensor-parallel rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..runtime.files import InputError
from .config import Config


class Linear(NamedTuple):
    name: str
    n: int
    k: int
    row_parallel: bool = False  # K is cut over more than one rank
    has_bias: bool = False
    is_gate: bool = False  # listed only if it is in block FP8


def share(config: Config, what: str, size: int, ranks: int) -> int:
    """Return one rank's share of `size`, or raise if the shares would differ."""
    if size % ranks:
        raise InputError(f"--tp {ranks} does not divide the {size} {what} of {config.name}")
    return size // ranks


def attention(config: Config, layer: int, tp: int) -> Iterator[Linear]:
    hidden = config.size("hidden_size")
    heads = share(config, "attention heads", config.size("num_attention_heads"), tp)
    match config.family.attention:
        case None:
            return iter(())
        case "V4":
            return _deepseek_v4(config, layer, hidden, heads, tp)
        case "MLA":
            return _latent(config, layer, hidden, heads, tp)
        case "hybrid" if _is_gated_delta_net(config, layer):
            return _gated_delta_net(config, hidden, tp)
    return _grouped_query(config, hidden, heads, tp)


def _grouped_query(config: Config, hidden: int, heads: int, tp: int) -> Iterator[Linear]:
    family = config.family
    head = config.size("head_dim", default=hidden // (heads * tp))
    kv_heads = config.size("num_key_value_heads", default=heads * tp)
    kv_heads = 1 if tp % kv_heads == 0 else share(config, "KV heads", kv_heads, tp)  # replicated
    is_gated = family.attention == "hybrid" and config.get("attn_output_gate", default=False)
    queries = 2 * heads if is_gated else heads
    biased = family.biased if config.get("attention_bias", "qkv_bias", default=False) else ()
    for linear in (
        Linear("qkv_proj", (queries + 2 * kv_heads) * head, hidden),
        Linear("o_proj", hidden, heads * head, row_parallel=tp > 1),
    ):
        name = f"{family.self_attention}.{linear.name}"
        yield linear._replace(name=name, has_bias=linear.name in biased)


def _is_gated_delta_net(config: Config, layer: int) -> bool:
    if kind := config.of_layer("layer_types", layer):
        return bool(kind == "linear_attention")
    return (layer + 1) % config.size("full_attention_interval", default=1) != 0


def _gated_delta_net(config: Config, hidden: int, tp: int) -> Iterator[Linear]:
    keys, values = (
        share(config, f"linear {part} heads", config.size(f"linear_num_{part}_heads"), tp)
        * config.size(f"linear_{part}_head_dim")
        for part in ("key", "value")
    )
    yield Linear("linear_attn.in_proj_qkvz", 2 * (keys + values), hidden)
    if "in_proj_ba" in config.family.gates:
        gates = 2 * config.size("linear_num_value_heads") // tp
        yield Linear("linear_attn.in_proj_ba", gates, hidden, is_gate=True)
    yield Linear("linear_attn.out_proj", hidden, values, row_parallel=tp > 1)


def _latent(config: Config, layer: int, hidden: int, heads: int, tp: int) -> Iterator[Linear]:
    nope, rope, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
    if q_rank:
        yield Linear("self_attn.fused_qkv_a_proj", q_rank + kv_rank + rope, hidden)
        yield Linear("self_attn.q_b_proj", heads * (nope + rope), q_rank)
    else:
        yield Linear("self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden)
        yield Linear("self_attn.q_proj", heads * (nope + rope), hidden)
    yield Linear("self_attn.kv_b_proj", heads * (nope + value), kv_rank)
    yield Linear("self_attn.o_proj", hidden, heads * value, row_parallel=tp > 1)
    if q_rank and _has_indexer(config, layer):
        yield Linear("self_attn.indexer.wq_b", _indexer_width(config), q_rank)
        if config.engine == "sglang":  # vLLM widens it to bf16
            yield Linear("self_attn.indexer.wk", config.size("index_head_dim"), hidden)


def _has_indexer(config: Config, layer: int) -> bool:
    """Whether a layer has sparse attention's indexer, and does not reuse an earlier layer's."""
    if not config.has("index_n_heads"):
        return False
    if kind := config.of_layer("indexer_types", layer):
        return bool(kind != "shared")
    if isinstance(pattern := config.text.get("index_topk_pattern"), str | list):
        return list(pattern[layer : layer + 1]) != ["S"]
    offset = config.size("index_skip_topk_offset", default=2)
    return max(layer - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0


def _deepseek_v4(config: Config, layer: int, hidden: int, heads: int, tp: int) -> Iterator[Linear]:
    head, q_rank, o_rank = map(config.size, ("head_dim", "q_lora_rank", "o_lora_rank"))
    groups = share(config, "output groups", config.size("o_groups"), tp)
    module = config.family.self_attention
    fused = "wqkv_a" if config.engine == "sglang" else "fused_wqa_wkv"
    yield Linear(f"{module}.{fused}", q_rank + head, hidden)
    yield Linear(f"{module}.wq_b", heads * head, q_rank)
    yield Linear(f"{module}.wo_a", groups * o_rank, heads * head // groups)
    yield Linear(f"{module}.wo_b", hidden, groups * o_rank, row_parallel=tp > 1)
    is_sparse = config.of_layer("layer_types", layer) == "compressed_sparse_attention"
    if is_sparse or config.of_layer("compress_ratios", layer) == 4:
        yield Linear(f"{module}.indexer.wq_b", _indexer_width(config), q_rank)


def _indexer_width(config: Config) -> int:
    return config.size("index_n_heads") * config.size("index_head_dim")


def mlp(config: Config, name: str, width: int, tp: int) -> Iterator[Linear]:
    hidden, width = config.size("hidden_size"), share(config, f"columns in {name}", width, tp)
    if config.family.gated_mlp:
        yield Linear(f"{name}.gate_up_proj", 2 * width, hidden)
    else:
        yield Linear(f"{name}.up_proj", width, hidden)
    yield Linear(f"{name}.down_proj", hidden, width, row_parallel=tp > 1)


def latent_projections(config: Config) -> Iterator[Linear]:
    """Yield Nemotron-H's linears into and out of its experts' latent space, if it has one."""
    if latent := config.size("moe_latent_size", default=0):
        hidden, name = config.size("hidden_size"), config.family.moe
        yield Linear(f"{name}.fc1_latent_proj", latent, hidden)
        yield Linear(f"{name}.fc2_latent_proj", hidden, latent)


def per_layer_inputs(config: Config) -> Iterator[Linear]:
    """Yield Gemma 4's linears for the embedding that each layer has of its own, if it has one."""
    if size := config.size("hidden_size_per_layer_input", default=0):
        yield Linear("per_layer_input_gate", size, config.size("hidden_size"))
        yield Linear("per_layer_projection", config.size("hidden_size"), size)


def dense_width(config: Config, layer: int) -> int:
    """Return the width of a layer's dense MLP. Gemma 4 may double it where layers share a KV."""
    width = config.size("dense_intermediate_size", default=0) or config.size("intermediate_size")
    if not config.get("use_double_wide_mlp", default=False):
        return width
    first = config.size("num_hidden_layers") - config.size("num_kv_shared_layers", default=0)
    return 2 * width if layer >= first > 0 else width


def router_gate(config: Config, experts: int) -> Iterator[Linear]:
    if "router.proj" in config.family.gates:
        yield Linear("router.proj", experts, config.size("hidden_size"), is_gate=True)
    if "gate" in config.family.gates:
        yield Linear(f"{config.family.moe}.gate", experts, config.size("hidden_size"), is_gate=True)
