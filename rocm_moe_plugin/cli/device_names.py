"""`--device NAME`: a GPU by any name that a driver or a user gives it."""

from __future__ import annotations

import re

from ..runtime.device import KNOWN_DEVICES, MODELS, ROCM, Device
from ..runtime.files import InputError

EXAMPLES = "mi210, mi300x, mi355x, w7900, rx9070xt, strix-halo, gfx942"

# Brands, form factors, virtual functions and memory sizes, none of which tells two models apart.
_NOISE = re.compile(
    r"\b\d+ ?gb\b|amd|instinct|radeon|graphics|accelerator|mxgpu|i?gpu|apu|pcie|oam|vf|hf"
    r"|dual ?slot|ai ?pro|pro|rx|[^a-z0-9]"
)
_NICKNAMES = {
    **{f"mi{number}": f"mi{number}x" for number in (300, 308, 325, 350, 355, 455)},
    "mi250xmi250": "mi250x",  # the driver has one name for both
    "strixhalo": "8060s",
    "strixpoint": "890m",
    "krackanpoint": "860m",
    "ryzenaimax395": "8060s",
    "ryzenaimax390": "8050s",
    "ryzenaimax385": "8050s",
}


def device_named(text: str) -> Device:
    """Return the GPU for "mi300x", "AMD Instinct MI300X VF" or "gfx942:sramecc+:xnack-"."""
    name = text.lower().replace("_", " ")
    model = _NOISE.sub("", re.sub(r"\(.*?\)|^.* w(/|ith )", "", name))  # "Ryzen ... w/ Radeon ..."
    for key, device in KNOWN_DEVICES.items():
        if key.removeprefix("rx") == _NICKNAMES.get(model, model):
            return device
    match = re.search(r"\bgfx[ -]?(\w+(-strict)?)\b(?!-generic)", name)
    if match and (arch := f"gfx{match[1]}") in MODELS:
        models = (device for device in KNOWN_DEVICES.values() if device.arch == arch)
        return next(models, Device("an AMD GPU", arch, 0, ROCM))
    if text.strip() and not model:
        raise InputError(
            f"--device {text!r:.80} is what drivers call many GPUs; give the model, or the gfx "
            "name that rocminfo prints"
        )
    raise InputError(
        f"--device {text!r:.80} is not one of {EXAMPLES}, nor another AMD GPU known here; "
        f"the architectures are {', '.join(MODELS)}"
    )
