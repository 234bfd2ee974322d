"""One trained layer in block FP8, with the activations that the text gives it.

`python -m testing.trained.layer` exports it and prints where. Its 60 MB are all that
test_layer.py and the benchmark need, so a GPU machine with no network can take a copy.
"""

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .checkpoint import block_fp8
from .model import cached, download
from .original import LAYER, original_run

TOP_K = 8
MODULES = {
    "q_proj": "self_attn.q_proj",
    "o_proj": "self_attn.o_proj",
    "w13": "block_sparse_moe.input_linear",
    "w2": "block_sparse_moe.output_linear",
}


class TrainedLayer:
    """`input` and `output` take "q_proj", "o_proj" or "moe". Outputs are the fp32 original's."""

    def __init__(self, device):
        self._tensors = load_file(export() / "layer.safetensors", device)
        self.logits = self._tensors["router.logits"][LAYER]
        self.all_layers_logits = self._tensors["router.logits"].flatten(0, 1)

    def weight(self, name):
        """Return the FP8 values and block scales of one of the `MODULES`."""
        return self._tensors[f"{name}.weight"], self._tensors[f"{name}.weight_scale_inv"]

    def input(self, name):
        return self._tensors[f"{name}.input"]

    def output(self, name):
        return self._tensors[f"{name}.output"]


def export():
    return cached("layer", ["layer.py", "checkpoint.py", "original.py", "text.txt"], _write)


def _write(folder):
    tensors = {name: value for name, value in original_run().items() if "." in name}
    with safe_open(download() / "model.safetensors", "pt") as file:
        for name, module in MODULES.items():
            parts = block_fp8(file.get_tensor(f"model.layers.{LAYER}.{module}.weight"))
            tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    save_file(tensors, folder / "layer.safetensors")


if __name__ == "__main__":
    print(export())
