"""`experts_implementation="rocm_moe"` in real transformers, against its eager experts."""

import copy
from functools import partial

import pytest
import torch
import transformers

from examples.finetune import finetune
from rocm_moe_plugin.experts.training import triton_backend
from rocm_moe_plugin.transformers import register
from testing.machines import MI250X
from testing.oracles import DEVICE
from testing.training import assert_all_close, results

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "moe_intermediate_size": 40,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
IDS = torch.tensor([[0, 3], [1, 0], [3, 1], [1, 3], [0, 1]], device=DEVICE)  # none picks 2
FAMILIES = {
    "silu": ("qwen3_moe", "Qwen3Moe", {}),
    "gelu": ("mixtral", "Mixtral", {"hidden_act": "gelu"}),
    "transposed, biases and its own gate": ("gpt_oss", "GptOss", {}),
    "silu in its own gate": ("deepseek_v4", "DeepseekV4", {"swiglu_limit": 1.25}),
    "no gate": ("nemotron_h", "NemotronH", {}),
}


@pytest.fixture(autouse=True)
def _on_our_kernels(request):
    register()
    if DEVICE == "cpu" and "reference" not in request.node.name:
        request.getfixturevalue("pretend")(MI250X)  # for which Triton is chosen, and interpreted


def experts(folder, family, settings, dtype=torch.float16):
    module = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(transformers, f"{family}Config")()
    config.update(SIZES | settings)
    layer = getattr(module, f"{family}Experts")(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return layer.to(DEVICE, dtype)


def step(layer, implementation, x, weights, dy, ids=IDS):
    layer.config._experts_implementation = implementation
    tensors = {"x": x, "topk_weights": weights}
    tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}

    def run(x, topk_weights, **parameters):
        return layer(x, ids, topk_weights)

    return results(run, tensors | dict(layer.named_parameters()), dy)


def inputs(dtype=torch.float16):
    draws = torch.randn(5, 48), torch.rand(5, 2) + 0.2, torch.randn(5, 48)
    return [each.to(DEVICE, dtype) for each in draws]


def assert_as_eager(layer, ids=IDS):
    given = inputs()
    ours = step(layer, "rocm_moe", *given, ids)
    here = ids < 4
    x, weights, dy = (each.double() for each in given)
    right = step(copy.deepcopy(layer).double(), "eager", x, weights * here, dy, ids * here)
    right["topk_weights"] *= here
    assert_all_close(ours, right, torch.float16)


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients_are_eagers(family, monkeypatch):
    fused, silu_gate = [], triton_backend.silu_gate
    monkeypatch.setattr(triton_backend, "silu_gate", lambda x: fused.append(x) or silu_gate(x))
    assert_as_eager(experts(*FAMILIES[family]))
    assert len(fused) == (family == "silu")


def test_another_ranks_experts_add_nothing():
    assert_as_eager(experts("gpt_oss", "GptOss", {}), IDS.masked_fill(IDS == 1, 4))


def test_a_norm_after_each_expert():
    if not hasattr(layer := experts(*FAMILIES["silu"]), "has_post_expert_norm"):
        pytest.skip("this release of transformers has no such norm")
    gain = torch.rand(4, 48, device=DEVICE) + 0.5
    layer.has_post_expert_norm = True
    layer._apply_post_expert_norm = lambda y, ids: torch.rms_norm(y, [48]) * gain[ids].to(y.dtype)
    given = inputs()
    ours = step(layer, "rocm_moe", *given)
    right = step(layer.double(), "batched_mm", *(each.double() for each in given))
    assert_all_close(ours, right, torch.float16)


def test_fp32_experts_need_autocast():
    layer = experts(*FAMILIES["silu"]).float()
    run = partial(step, layer, "rocm_moe", *(given := [each.float() for each in inputs()]))
    with pytest.raises(TypeError, match=r"gate_up_proj is torch\.float32.*autocast"):
        run()
    with torch.autocast(DEVICE, torch.float16):
        ours = run()
    assert {each.dtype for each in ours.values()} == {torch.float32}
    assert_all_close(ours, step(layer, "eager", *given), torch.float16)


def test_bad_indices_are_quoted():
    with pytest.raises(ValueError, match=r"top_k_index must have shape \(5, k\).*got \(4, 2\)"):
        step(experts(*FAMILIES["silu"]), "rocm_moe", *inputs(), IDS[:4])


def test_the_example_follows_eagers_loss_on_a_small_model_and_the_reference(tmp_path):
    config = transformers.GraniteMoeConfig(
        vocab_size=64, hidden_size=48, intermediate_size=40, num_hidden_layers=2,
        num_attention_heads=2, num_local_experts=4, initializer_range=0.2,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    ids = torch.randint(64, (1, 24))
    ours, eager = (
        torch.tensor(finetune(tmp_path, ids, name, 14, 2, 0.02)) for name in ("rocm_moe", "eager")
    )
    assert eager[-1] < 0.8 * eager[0]
    assert (ours / eager - 1).abs().max() < 0.03
