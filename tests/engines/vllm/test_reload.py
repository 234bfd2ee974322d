"""A served weight across repeated post-load hooks, reloads and exports."""

import pytest
import torch

from testing.checkpoints import COMPRESSED_TENSORS, FP8, MODELOPT, QUARK
from testing.machines import MI308X, MI355X
from testing.oracles import FN, random_weight
from testing.vllm_layers import AITER, NO_AITER, assert_answers, decision, tune

N, K = 256, 512  # vLLM pads rows of this length
both_fp8_types = pytest.mark.parametrize("gpu", [MI355X, MI308X], ids=lambda gpu: gpu.arch)


def process(layer):
    layer.quant_method.process_weights_after_loading(layer)


@both_fp8_types
def test_a_repeated_hook_changes_nothing(gpu, rocm, tables):
    tune(tables, gpu, (N, K))
    vllm = rocm(gpu)
    layer = vllm.linear(n=N, k=K)
    process(layer)
    assert decision(vllm, layer) == ("aiter", "bpreshuffle")
    assert_answers(layer)


@pytest.mark.parametrize("reloaded", [slice(0, 32), slice(16, 32)], ids=["whole", "one shard"])
def test_rows_loaded_again_are_shuffled_once_into_the_same_storage(reloaded, rocm, tables):
    tune(tables, shape=(32, 128), library="cktile")
    vllm, rows = rocm(), (torch.arange(32.0) % 16)[:, None].repeat(1, 128)
    layer = vllm.linear(n=32, k=128, weights=(rows.to(FN), torch.ones(1, 1)))
    address, loader = layer.weight.data_ptr(), layer.weight.weight_loader
    checked = vllm.planner.report.checked_kernels

    rows[reloaded] = 15 - rows[reloaded]
    layer.weight.data[reloaded] = rows[reloaded].to(FN)
    process(layer)
    assert layer(torch.ones(1, 128))[0].tolist() == [rows.sum(1).tolist()]
    assert layer.weight.weight_loader == loader
    assert vllm.planner.report.checked_kernels == checked
    if hasattr(type(layer.weight), "load_row_parallel_weight"):  # releases that keep the object
        assert layer.weight.data_ptr() == address


@both_fp8_types
@pytest.mark.parametrize("name", ["self_attn.o_proj", "self_attn.kv_b_proj"])  # shuffled, padded
def test_a_direct_reload_may_leave_out_the_weight_or_the_scale(name, gpu, rocm):
    vllm = rocm(gpu, NO_AITER | {"VLLM_RELOAD_MODE": "direct", "ROCM_MOE_LINEAR": "triton"})
    if vllm.is_older:
        pytest.skip("direct reloads came with vLLM 0.35")
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    layer = vllm.linear(name, N, K, process=False)
    model, arguments = torch.nn.Sequential(layer), (vllm.config.model_config, torch.device("cpu"))
    process_weights_after_loading(model, *arguments)
    assert decision(vllm, layer) == ("triton", "plain" if "kv_b" in name else "bpreshuffle")
    parameters = layer.weight, layer.weight_scale_inv
    addresses = [parameter.data_ptr() for parameter in parameters]
    for sent in [], [0], [1], [0, 1]:
        old, new = layer.checkpoint, random_weight(N, K)
        start_reload(model)
        for i in sent:
            parameters[i].data.copy_(new[i])
        finish_reload(model, *arguments)
        layer.checkpoint = [new[i] if i in sent else old[i] for i in (0, 1)]
        assert_answers(layer)
        assert [parameter.data_ptr() for parameter in parameters] == addresses


@pytest.mark.parametrize(
    "quantization", [FP8, COMPRESSED_TENSORS, QUARK, MODELOPT], ids=lambda q: q["quant_method"]
)
def test_exports_are_plain_in_every_checkpoint_format(quantization, rocm, tables):
    tune(tables, shape=(N, K))
    vllm = rocm(env=AITER, quantization=quantization, plug_in=False)
    if quantization in (QUARK, MODELOPT) and vllm.is_older:
        pytest.skip("this vLLM may not load the format's block-FP8 linears")
    from rocm_moe_plugin.engines.vllm.layer_facts import linear_kernel
    from rocm_moe_plugin.engines.vllm.weights import unshuffled

    layer = vllm.plug_in().linear(n=N, k=K)
    assert decision(vllm, layer) == ("aiter", "bpreshuffle") and linear_kernel(layer).plan
    with unshuffled(torch.nn.Sequential(layer, layer)):
        assert torch.equal(layer.weight.float(), layer.checkpoint[0].float())
        layer.checkpoint = random_weight(N, K)[0], layer.checkpoint[1]
        layer.weight.data.copy_(layer.checkpoint[0])  # a reload in vLLM's own layout
    process(layer)
    assert_answers(layer)
