"""A layer's linears, under vLLM's names, and their (N, K) on one tensor-parallel rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..files import InputError
from .config import Config


class Linear(NamedTuple):
    name: str
    n: int
    k: int
    row_parallel: bool = False  # K is cut over more than one rank
    has_bias: bool = False


def share(config: Config, what: str, size: int, ranks: int, flag: str = "--tp") -> int:
    """Return one rank's share of `size`, or raise if the shares would differ."""
    if size % ranks:
        raise InputError(f"{flag} {ranks} does not divide the {size} {what} of {config.name}")
    return size // ranks


def attention(config: Config, layer: int, tp: int) -> Iterator[Linear]:
    hidden = config.size("hidden_size")
    heads = share(config, "attention heads", config.size("num_attention_heads"), tp)
    if not config.family.known_attention:
        return iter(())
    if config.has("o_lora_rank"):
        return _deepseek_v4(config, layer, hidden, heads, tp)
    if config.size("kv_lora_rank", default=0):
        return _latent(config, layer, hidden, heads, tp)
    if _is_gated_delta_net(config, layer):
        return _gated_delta_net(config, hidden, tp)
    return _grouped_query(config, hidden, heads, tp)


def _grouped_query(config: Config, hidden: int, heads: int, tp: int) -> Iterator[Linear]:
    head = config.size("head_dim", default=hidden // (heads * tp))
    kv_heads = config.size("num_key_value_heads", default=heads * tp)
    kv_heads = 1 if tp % kv_heads == 0 else share(config, "KV heads", kv_heads, tp)  # replicated
    queries = 2 * heads if config.get("attn_output_gate", default=False) else heads
    biased = config.get("attention_bias", "qkv_bias", default=False)
    yield Linear("self_attn.qkv_proj", (queries + 2 * kv_heads) * head, hidden, has_bias=biased)
    yield Linear("self_attn.o_proj", hidden, heads * head, row_parallel=tp > 1)


def _is_gated_delta_net(config: Config, layer: int) -> bool:
    if not config.has("linear_num_value_heads"):
        return False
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
    has_indexer = (
        config.has("index_n_heads") and config.of_layer("indexer_types", layer) != "shared"
    )
    if q_rank and has_indexer:  # vLLM runs the indexer's wk in bf16
        yield Linear("self_attn.indexer.wq_b", _indexer_width(config), q_rank)


def _deepseek_v4(config: Config, layer: int, hidden: int, heads: int, tp: int) -> Iterator[Linear]:
    head, q_rank, o_rank = map(config.size, ("head_dim", "q_lora_rank", "o_lora_rank"))
    groups = share(config, "output groups", config.size("o_groups"), tp)
    yield Linear("attn.fused_wqa_wkv", q_rank + head, hidden)
    yield Linear("attn.wq_b", heads * head, q_rank)
    yield Linear("attn.wo_a", groups * o_rank, heads * head // groups)
    yield Linear("attn.wo_b", hidden, groups * o_rank, row_parallel=tp > 1)
    if config.of_layer("compress_ratios", layer) == 4:
        yield Linear("attn.indexer.wq_b", _indexer_width(config), q_rank)


def _indexer_width(config: Config) -> int:
    return config.size("index_n_heads") * config.size("index_head_dim")


def mlp(config: Config, name: str, width: int, tp: int) -> Iterator[Linear]:
    hidden, width = config.size("hidden_size"), share(config, f"columns in {name}", width, tp)
    yield Linear(f"{name}.gate_up_proj", 2 * width, hidden)
    yield Linear(f"{name}.down_proj", hidden, width, row_parallel=tp > 1)
