"""Which of a model's mixed layers run our wrapper, pass by pass."""

import random

import pytest
import torch

from rocm_moe_plugin.engines.bypass import Mixed, Seam, link, offer

OURS_UP_TO = 4


class Layer(torch.nn.Module, Mixed):
    """Returns who ran the batch, and whether that took our wrapper."""

    def __init__(self, key="plan", on_instance=False):
        super().__init__()
        if on_instance:
            self.forward = self.forward
        offer(self, key, self, Seam(self, "forward", lambda tokens: ("engine", False)))

    def forward(self, tokens):
        if self.notify:
            self.notify(tokens > OURS_UP_TO)
        return "engine" if tokens > OURS_UP_TO else "ours", True


def linked(layers):
    link(torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)}))
    return layers


def wrapped(layers, tokens):
    return [layer(tokens)[1] for layer in layers]


@pytest.mark.parametrize("on_instance", [False, True])
def test_only_the_first_and_the_last_look_up_the_engines_batch(on_instance):
    layers = linked([Layer(on_instance=on_instance) for _ in range(5)])
    before = [dict(vars(layer)) for layer in layers]
    for _ in range(2):
        assert wrapped(layers, 1) == [True] * 5
        assert wrapped(layers, 9) == [True, False, False, False, True]
        assert [vars(layer) for layer in layers] == before


def test_every_call_gets_its_plans_kernel_however_often_a_pass_calls_each_layer():
    layers, rng = linked([Layer() for _ in range(4)]), random.Random(0)
    for _ in range(200):
        batches = [rng.randint(1, 8) for _ in range(rng.randint(1, 3))]
        right = ["engine" if tokens > OURS_UP_TO else "ours" for tokens in batches]
        assert [[layer(tokens)[0] for tokens in batches] for layer in layers] == [right] * 4


def test_a_pass_that_was_cut_short_costs_no_later_batch_its_kernel():
    layers = linked([Layer() for _ in range(4)])
    wrapped(layers[:2], 9)
    assert [layer(1)[0] for layer in layers] == ["ours"] * 4
    assert wrapped(layers, 9) == [True, False, False, True]


def test_roles_and_plans_are_bypassed_apart():
    keys = "a", "a", "a", "b", "b", "b"
    blocks = linked([torch.nn.ModuleDict({"q": Layer(key), "kv": Layer(key)}) for key in keys])
    ran = [(block["q"](9), block["kv"](1)) for block in blocks]
    assert [q for (_, q), _ in ran] == [True, False, True] * 2
    assert {kv for _, (kv, _) in ran} == {"ours"}


def test_layers_may_share_what_serves_them():
    shared, between = Layer(), [torch.nn.Module() for _ in range(2)]
    for layer in between:
        offer(layer, "plan", shared, Seam(shared, "forward", lambda tokens: ("engine", False)))
    first, *_, last = linked([Layer(), *between, Layer()])
    assert wrapped([first, shared, last, shared], 9) == [True, False, True, True]


def test_a_draft_models_layer_is_not_among_the_targets():
    layers, draft = linked([Layer() for _ in range(3)]), Layer()
    layers[0](9)
    assert draft(1) == ("ours", True) and draft.notify is None
