"""One request to a real `vllm serve`, on loopback."""

import json
import socket
import time
import urllib.request
from contextlib import suppress

import torch

from .engine import Run, child, engine_options, environment


def serve_options(cpu, options=None):
    """The harness's engine options, as arguments of `vllm serve`."""
    words = []
    for name, value in (engine_options(cpu) | (options or {})).items():
        words += [f"--{name.replace('_', '-')}"] + [json.dumps(value)] * (value is not True)
    return words


def serve_one_request(folder, model, request, switches, options=None):
    """The server's answer to a completion `request`, and its run."""
    cpu = not torch.cuda.is_available()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += serve_options(cpu, options)

    folder.mkdir(parents=True)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with child(command, folder, environment(folder, cpu, switches)) as server:
        deadline = time.monotonic() + 900
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(1)
        else:
            raise RuntimeError(f"vllm serve did not start:\n{Run(folder).log[-6000:]}")
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        post = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)
        with direct.open(post, timeout=300) as response:
            return json.load(response), Run(folder)
