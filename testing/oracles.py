"""float64 answers, written apart from the package's own references, and inputs to ask them."""

import math

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# Rounding to the type, and a little for Hopper's FP8 units, which add with 14 bits.
ROW_ERROR = {torch.bfloat16: 4e-3, torch.float16: 1e-3, torch.float32: 1e-3}


def route(
    logits, bias, top_k, num_groups=1, topk_groups=1, renormalize=True, scale=1.0, scoring="sigmoid"
):
    """Weights, ids, and by how much each row's closest decision was won."""
    x = logits.double().cpu()
    softplus = torch.logaddexp(x, torch.zeros_like(x))
    scores = {"sigmoid": x.sigmoid(), "softmax": x.softmax(1), "sqrtsoftplus": softplus.sqrt()}[
        scoring
    ]
    choices = scores if bias is None else scores + bias.double().cpu()
    size, counted = x.shape[1] // num_groups, 1 if bias is None else 2
    ids, margins = [], []
    for choice in choices.tolist():
        worth = [
            sum(sorted(choice[g * size : (g + 1) * size])[-counted:]) for g in range(num_groups)
        ]
        groups, group_margin = _best(worth, range(num_groups), topk_groups)
        allowed = [e for g in sorted(groups) for e in range(g * size, (g + 1) * size)]
        picks, margin = _best(choice, allowed, top_k)
        ids.append(picks)
        margins.append(min(margin, group_margin))
    weights = scores.gather(1, torch.tensor(ids))
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, torch.tensor(ids), torch.tensor(margins)


def _best(values, candidates, count):
    """An exact tie is no close call: the lower id wins it."""
    ranked = sorted(candidates, key=lambda i: -values[i])
    gap = values[ranked[count - 1]] - values[ranked[count]] if count < len(ranked) else 0
    return ranked[:count], gap / max(abs(values[ranked[count - 1]]), 1e-30) or math.inf


def assert_routes(result, logits, bias, top_k, **options):
    weights, ids = (tensor.cpu() for tensor in result)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert weights.is_contiguous() and ids.is_contiguous()
    right_weights, right_ids, margins = route(logits, bias, top_k, **options)
    clear = margins > 2e-6  # closer than fp32 can tell
    assert clear.float().mean() > 0.7
    order, right_order = ids.argsort(1), right_ids.argsort(1)
    assert ids.gather(1, order)[clear].tolist() == right_ids.gather(1, right_order)[clear].tolist()
    assert (
        worst_row(weights.gather(1, order)[clear], right_weights.gather(1, right_order)[clear])
        < 1e-5
    )


def worst_row(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    error = (actual - expected).norm(dim=-1)  # a row that should be zero must be exactly that
    return torch.where(error == 0, 0.0, error / expected.norm(dim=-1)).max().item()


def random_weight(n, k, dtype=FN, device=DEVICE):
    weight = (torch.randn(n, k, device=device) * 40).clamp(-224, 224).to(dtype)
    return weight, (torch.rand(-(-n // 128), -(-k // 128), device=device) + 0.1) / (20 * k**0.5)


def random_input(*shape, dtype=torch.bfloat16, device=DEVICE):
    """Each row, and each run of 128 values, has a size of its own."""
    sizes = (torch.rand(*shape[:-1], -(-shape[-1] // 128), device=device) * 4 - 2).exp2()
    sizes = sizes.repeat_interleave(128, -1)[..., : shape[-1]]
    return (torch.randn(shape, device=device) * sizes).to(dtype)


def dequantized(values, scale, rows_to_a_scale=1):
    rows = torch.arange(values.shape[-2], device=values.device) // rows_to_a_scale
    columns = torch.arange(values.shape[-1], device=values.device) // 128
    return values.float().double() * scale.double()[..., rows[:, None], columns]


def quantized(x, dtype, nudge=0):
    limit = torch.tensor([448.0 if dtype == FN else 224.0], device=x.device)
    runs = x.float().split(128, -1)
    scales = [run.abs().amax(-1, keepdim=True).clamp(min=1e-10) / limit for run in runs]
    values = torch.cat([run * (1 / scale) for run, scale in zip(runs, scales, strict=True)], -1)
    return (values * (1 + nudge)).to(dtype), torch.cat(scales, -1)


def linear(x, weight, scale, bias=None, x_scale=None, fp8=None):
    if x_scale is None:
        x, x_scale = quantized(x, fp8 or weight.dtype)
    y = dequantized(x, x_scale) @ dequantized(weight, scale, 128).T
    return y if bias is None else y + bias.double()


def random_weights(groups, n, k, dtype=FN, device=DEVICE):
    weights, scales = zip(*(random_weight(n, k, dtype, device) for _ in range(groups)), strict=True)
    return torch.stack([w.view(torch.uint8) for w in weights]).view(dtype), torch.stack(scales)


def random_picks(tokens, experts, top_k, device=DEVICE):
    ids = torch.rand(tokens, experts, device=device).argsort(1)[:, :top_k].int()
    return torch.rand(tokens, top_k, device=device, dtype=torch.float32) + 0.1, ids


def experts(x, w13, w2, weights, ids, fp8=FN, nudge=0):
    """`w13` and `w2` are (values, scale). Gate and up are rounded to x's type, as engines do.
    A `nudge` tips activations that lie halfway between two FP8 values."""
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in range(len(w13[0])):
        tokens, slots = torch.where(ids == expert)
        if len(tokens):
            both = linear(x[tokens], w13[0][expert], w13[1][expert], fp8=fp8)
            gate, up = both.to(x.dtype).double().chunk(2, 1)
            h, h_scale = quantized(gate * gate.sigmoid() * up, fp8, nudge)
            result = linear(h, w2[0][expert], w2[1][expert], x_scale=h_scale)
            y.index_add_(0, tokens, result * weights[tokens, slots, None].double())
    return y


def grouped(x, weight, sizes):
    """For sizes that fit. It has gradients."""
    runs = x.double().split([*sizes, len(x) - sum(sizes)])
    products = [run @ w.double().T for run, w in zip(runs, weight.unbind(), strict=False)]
    return torch.cat([*products, products[0].new_zeros(len(runs[-1]), weight.shape[1])])


def aligned(ids, block, experts, *_, **__):
    """In place of the engines' compiled sort: each expert's picks, padded to whole blocks."""
    picks = [(ids.flatten() == expert).nonzero()[:, 0] for expert in range(experts)]
    padded = [torch.nn.functional.pad(p, (0, -len(p) % block), value=ids.numel()) for p in picks]
    owners = torch.cat([torch.full((len(p) // block,), e) for e, p in enumerate(padded)])
    return torch.cat(padded).int(), owners.int(), torch.tensor([len(owners) * block]).int()
