"""Weights that change while a server is running."""

import pytest
import torch

from testing.machines import MI300X, MI355X

from .test_linear import FORMATS, O_PROJ, is_right, stored


@pytest.fixture
def shuffled(start):
    return start("linear", gpu=MI355X, ROCM_MOE_LINEAR="aiter")


def as_tensors(folder):
    return list(
        zip((f"{O_PROJ}.weight", f"{O_PROJ}.weight_scale_inv"), stored(folder), strict=True)
    )


@FORMATS
def test_an_update_from_disk_keeps_the_storage(compressed, shuffled, checkpoint):
    old, new = (checkpoint("minimax", compressed, seed) for seed in (0, 1))
    model = shuffled.load(old)
    layer = model.get_submodule(O_PROJ)
    if not hasattr(layer.weight, "weight_loader"):
        pytest.skip("this SGLang cannot reload such a checkpoint, with the plugin or without")
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    assert shuffled.updater.update_weights_from_disk(str(new), "auto")[0]
    assert is_right(model, new) and layer.weight.is_shuffled
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses


@pytest.mark.parametrize("load_format", [None, "direct"])
def test_an_update_of_one_layer_leaves_the_others(load_format, shuffled, checkpoint):
    old, new = checkpoint("minimax"), checkpoint("minimax", seed=1)
    model = shuffled.load(old)
    assert shuffled.updater.update_weights_from_tensor(as_tensors(new), load_format)[0]
    assert is_right(model, new) and is_right(model, old, "model.layers.0.self_attn.o_proj")


def test_an_update_session(shuffled, checkpoint):
    old, new = checkpoint("minimax"), checkpoint("minimax", seed=1)
    model, updater = shuffled.load(old), shuffled.updater
    if not hasattr(updater, "begin_weight_update"):
        pytest.skip("this SGLang has no sessions")
    updater.begin_weight_update()
    assert updater.load_weights_from_distributed(as_tensors(new))[0]
    assert is_right(model, new)
    assert not updater.end_weight_update(run_post_load=False)
    assert is_right(model, new)


@FORMATS
@pytest.mark.parametrize("backend", ["aiter", "triton"])
def test_post_processing_again_never_shuffles_twice(backend, compressed, start, checkpoint):
    from rocm_moe_plugin.engines.sglang.weights import lay_out

    folder = checkpoint("minimax", compressed)
    model = start("linear", gpu=MI355X, ROCM_MOE_LINEAR=backend).load(folder)
    layer = model.get_submodule(O_PROJ)
    before = layer.weight.view(torch.uint8).clone()
    layer.quant_method.process_weights_after_loading(layer)
    lay_out(model)
    assert torch.equal(layer.weight.view(torch.uint8), before) and is_right(model, folder)


def test_an_update_that_raises_leaves_the_weights_usable(shuffled, checkpoint):
    model = shuffled.load(checkpoint("minimax"))
    with pytest.raises(KeyError):
        shuffled.updater.update_weights_from_tensor([("nothing", torch.zeros(1))], "direct")
    assert is_right(model, checkpoint("minimax"))


def test_on_gfx942_an_update_is_refused_before_it_writes(start, checkpoint):
    old, new = checkpoint("minimax"), checkpoint("minimax", seed=1)
    engine = start("linear", gpu=MI300X, ROCM_MOE_LINEAR="aiter")
    model, updater = engine.load(old), engine.updater
    for done, message in (
        updater.update_weights_from_disk(str(new), "auto"),
        updater.update_weights_from_tensor(as_tensors(new)),
        updater.update_weights_from_ipc(None),
    ):
        assert not done and "Restart the server on the new weights" in message
    if hasattr(updater, "load_rejection"):  # which a session asks before it begins
        assert "Restart the server" in updater.load_rejection("begin_weight_update")
    assert is_right(model, old)
