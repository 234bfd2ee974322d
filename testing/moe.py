"""MoE blocks of any format, with an oracle in float64."""

from unittest import mock

import torch

from rocm_moe_plugin import fused_moe, select_experts
from rocm_moe_plugin.block.dispatch import MoeWeights, Norm, run_moe
from rocm_moe_plugin.topk.problem import Routing

from .formats import Layer
from .oracles import worst_row


def _first(stack):
    return stack[0] if isinstance(stack, torch.Tensor) else stack.expert(0)


class Block:
    """Routed experts of one `kind`, and a shared expert of the kind `shared`, if that is given."""

    def __init__(
        self, kind, shared=None, *, experts=8, hidden=256, width=128, shared_width=None, top_k=2,
        gate_dtype=None, expert_map=None, routing=None, **options,
    ):  # fmt: skip
        self.routed = routed = Layer(kind, experts, hidden, width, **options)
        options.pop("bias", None)
        self.shared = shared and Layer(shared, 1, hidden, shared_width or width, **options)
        self.top_k, self.expert_map, self.routing = top_k, expert_map, routing or {"scale": 2.5}
        known = experts if expert_map is None else len(expert_map)
        gate = torch.randn(known, hidden, device=routed.device) * hidden**-0.5
        self.gate = gate.to(gate_dtype or routed.dtype)
        self.bias = torch.randn(known, device=routed.device) / 20

    def inputs(self, tokens):
        is_fp8 = self.shared and self.shared.is_fp8  # and so it needs x of few bits
        return (self.shared if is_fp8 else self.routed).inputs(tokens, 1)[0]

    def arguments(self):
        """Those of `fused_moe` after x: the positional ones, and the keywords."""
        routed, shared = self.routed, self.shared
        keywords = {"expert_map": self.expert_map, **self.routing, **routed.options}
        keywords["shared"] = (_first(shared.w13), _first(shared.w2)) if shared else None
        return (self.gate, self.bias, routed.w13, routed.w2, self.top_k), keywords

    def __call__(self, x, backend="triton", **changes):
        positional, keywords = self.arguments()
        return fused_moe(x, *positional, **keywords | changes, backend=backend)

    def route(self, x, logits=None):
        """The picks' weights and ids, and the shared expert's weight."""
        logits = x.double() @ self.gate.double().T if logits is None else logits
        weights, ids = select_experts(
            logits.float(), self.bias, self.top_k, backend="torch", **self.routing
        )
        return weights, ids, torch.ones_like(weights[:, :1])

    def oracle(self, x, nudge=0):
        weights, ids, shared_weights = self.route(x)
        if self.expert_map is not None:
            ids = self.expert_map[ids.long()]
        y = self.routed.oracle(x, weights, ids, nudge)
        if self.shared:
            y += self.shared.oracle(x, shared_weights, ids[:, :1] * 0, nudge)
        return y

    def assert_right(self, y, x):
        """Within the limits of `Layer.assert_right`."""
        low, high = (self.oracle(x, nudge) for nudge in (-2e-6, 2e-6))
        is_fp8 = all(layer.is_fp8 for layer in (self.routed, self.shared) if layer)
        limit = 0.006 if is_fp8 else {torch.bfloat16: 0.012}.get(x.dtype, 0.002)
        excess = (y - low).norm(dim=1) - limit * low.norm(dim=1) - (high - low).norm(dim=1)
        assert y.dtype == x.dtype and (excess <= 0).all(), (y - low).norm(dim=1) / low.norm(dim=1)

    def check(self, tokens, **changes):
        x = self.inputs(tokens)
        self.assert_right(self(x, **changes), x)

    def check_on_logits(self, tokens, backend="triton", dtype=torch.float32, before=3):
        """The block on logits that are some columns of a wider matrix, into a given buffer."""
        (gate, *tensors, top_k), _ = self.arguments()
        weights = MoeWeights(-gate, *tensors, None, self.expert_map)
        x, routing = self.inputs(tokens), Routing(len(gate), top_k, **self.routing)
        wide = torch.randn(tokens, before + len(gate), device=x.device).to(dtype)
        logits, out = wide[:, before:], torch.empty_like(x)
        run_moe(backend, x, weights, routing, logits=logits, out=out)
        with mock.patch.object(self, "route", return_value=self.route(x, logits)):
            self.assert_right(out, x)

    def check_behind_a_norm(self, tokens, offset=0.0, **more):
        """The norm against float64, and the block that it gates against the same block alone."""
        from rocm_moe_plugin.block.norm import norm_gate

        (*tensors, top_k), keywords = self.arguments()
        weights = MoeWeights(*tensors, keywords["shared"], self.expert_map, **more)
        x, residual = (torch.randn_like(self.inputs(tokens)) for _ in range(2))
        norm, inputs = Norm(torch.randn_like(x[0]), 0.5, offset), (x.clone(), residual.clone())
        total = x.double() + residual
        right = (
            total * (total.square().mean(1, True) + 0.5).rsqrt() * (norm.weight.double() + offset)
        )
        for block in None, weights:
            gated, added = norm_gate(x, residual, norm, block)
            torch.testing.assert_close(added, total.to(x.dtype), rtol=0, atol=0)
            torch.testing.assert_close(gated.normed, right.to(x.dtype))
        assert all(map(torch.equal, (x, residual), inputs))

        operands = "triton", gated.normed, weights, Routing(len(self.gate), top_k, **self.routing)
        assert worst_row(run_moe(*operands, gated=gated), run_moe(*operands).double()) < 0.004


class EngineBlock(Block):
    """A block with all that only the engines' models add: see `MoeWeights` and `run_moe`."""

    def __init__(self, *kinds, **options):
        super().__init__(*kinds, **options)
        like = self.gate[:, 0].to(self.routed.dtype)
        self.gate = self.gate[:, :-32]  # as if x were padded
        self.more = {
            "gate_bias": torch.randn_like(like),
            "shared_gate": torch.randn_like(self.gate[:1], dtype=like.dtype) / 8,
            "expert_scale": torch.rand_like(like) + 0.5,
        }

    def __call__(self, x, backend="triton", **changes):
        (*tensors, top_k), keywords = self.arguments()
        weights = MoeWeights(*tensors, keywords["shared"], self.expert_map, **self.more | changes)
        routing = Routing(len(self.gate), top_k, **self.routing)
        return run_moe(backend, x, weights, routing, gate_input=x.roll(1, 1))

    def route(self, x):
        gate_bias, shared_gate, expert_scale = (each.double() for each in self.more.values())
        logits = x.roll(1, 1)[:, :-32].double() @ self.gate.double().T + gate_bias
        weights, ids, _ = super().route(x, logits)
        return weights * expert_scale[ids], ids, (x[:, :-32].double() @ shared_gate.T).sigmoid()
