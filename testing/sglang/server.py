"""A real `sglang serve`, on loopback, on the CPU or on a GPU."""

import json
import os
import secrets
import socket
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

from ..checkpoints import VOCABULARY
from ..engine import HARNESS, Run, child
from .plugin import ENTRY_POINTS
from .reference import STEPS, Answer

OFFLINE = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
ON_THE_CPU = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # the tensors are tiny, and a second thread only spins
}
ADMIN_KEY = secrets.token_hex(16)  # SGLang takes weight updates only from one who has it
_COMMON_OPTIONS = [
    f"--admin-api-key={ADMIN_KEY}",
    "--host=127.0.0.1",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--skip-server-warmup",
    "--skip-tokenizer-init",
]
CPU_OPTIONS = [
    *_COMMON_OPTIONS,
    "--device=cpu",
    "--attention-backend=torch_native",
    "--max-total-tokens=512",
    "--chunked-prefill-size=8",
    "--disable-overlap-schedule",
]
GPU_OPTIONS = [  # small, since several servers share the GPU
    *_COMMON_OPTIONS,
    "--attention-backend=triton",
    "--max-total-tokens=4096",
    "--max-running-requests=4",
    "--context-length=2048",
    "--mem-fraction-static=0.9",  # a cap: what others take while it loads counts against it
    "--chunked-prefill-size=64",
    "--cuda-graph-max-bs-prefill=16",
    "--disable-radix-cache",
]


def write_site(site):
    """A folder that, on the path, makes the harness one of SGLang's plugins."""
    (site / "harness-0.dist-info").mkdir(parents=True)
    (site / "harness-0.dist-info/METADATA").write_text("Name: harness\nVersion: 0\n")
    (site / "harness-0.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    (site / HARNESS.name).symlink_to(HARNESS)
    return site


def environment(folder, switches, cpu=True, scenario=None):
    """A server's environment. The plugin is found as installed; only the harness joins the path.

    On a GPU, SGLang's own switches are inherited: its image may need them.
    """
    ours = ("ROCM_MOE_", "AITER_", "SGLANG_") if cpu else ("ROCM_MOE_",)
    path = [str(write_site(folder / "site")), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(ours)},
        **OFFLINE,
        **(ON_THE_CPU if cpu else {}),
        "HARNESS": json.dumps({"cpu": cpu} | (scenario or {})),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "ROCM_MOE_REPORT": str(folder / "report.json"),
        **switches,
    }


@dataclass
class Server(Run):
    port: int
    process: object

    def started(self):
        """Wait until it serves, or has stopped."""
        deadline = time.monotonic() + 900
        while "fired up" not in self.log:
            if self.process.poll() is not None:
                return False
            assert time.monotonic() < deadline, f"sglang serve hangs:\n{self.log[-6000:]}"
            time.sleep(0.2)
        return True

    def post(self, path, **body):
        assert self.started(), f"sglang serve did not start:\n{self.log[-6000:]}"
        url = f"http://127.0.0.1:{self.port}/{path}"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=600) as response:
                return json.load(response)
        except OSError as error:
            raise RuntimeError(f"{path} failed:\n{self.log[-6000:]}") from error

    def answers(self, prompts, steps=STEPS):
        """Greedy answers to one batch of prompts."""
        replies = self.post(
            "generate",
            input_ids=prompts,
            sampling_params={"temperature": 0, "max_new_tokens": steps, "ignore_eos": True},
            return_logprob=True,
            token_ids_logprob=[list(range(VOCABULARY))] * len(prompts),
        )
        return [_answer(*pair) for pair in zip(prompts, replies, strict=True)]

    def answer(self, prompt, steps=STEPS):
        return self.answers([prompt], steps)[0]

    def update(self, checkpoint):
        assert self.post("update_weights_from_disk", model_path=str(checkpoint))["success"]

    def backends(self, operator, rank=0):
        entries = self.entries(operator, rank)
        return {name: (entry["backend"], entry["layout"]) for name, entry in entries.items()}

    def calls(self, backend):
        """How often Python has launched each operator so far. Needs the `show_calls` scenario."""
        operators = ("router", "experts", "linear", "moe")
        return {name: self.log.count(f"harness: {name} on {backend}") for name in operators}


def _answer(prompt, reply):
    steps = reply["meta_info"]["output_token_ids_logprobs"]
    return Answer(prompt, reply["output_ids"], [[pick[0] for pick in step] for step in steps])


@contextmanager
def serve(folder, model, switches, options=(), *, cpu=True, **scenario):
    """Start a server and yield at once, so that the caller can work while it loads."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder.mkdir(parents=True)
    command = ["-c", "from sglang.cli.main import main; main()", "serve"]
    command += [f"--model-path={model}", f"--port={port}"]
    command += [*(CPU_OPTIONS if cpu else GPU_OPTIONS), *options]
    with child(command, folder, environment(folder, switches, cpu, scenario)) as process:
        yield Server(folder, port, process)
