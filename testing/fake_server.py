"""A stand-in for `vllm serve` and SGLang's server, with their routes and replies and no model.

FAKE_SERVER holds, for "off" and for "on", how it behaves. Each start notes its arguments,
environment and requests in the working folder. Like an engine, it has a worker process,
which first calls the function of `os` that FAKE_SERVER's "worker" names, such as setsid.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ENTRY = {"shape": "384x256", "layout": "plain", "batches": [], "eager_batches": [], "layers": ["a"]}
BATCHES = [  # on two forms of input
    {"first": first, "last": last, "backend": backend}
    for form in (
        [(1, 4, "triton"), (5, 8, "engine"), (9, 16, "triton")],
        [(1, 2, "triton"), (3, 8, "engine"), (9, 16, "sgl_kernel")],
    )
    for first, last, backend in form
]
REPORT = {
    "device": {"name": "MI300X", "arch": "gfx942", "compute_units": 304, "rocm": [7, 0]},
    "entries": [
        ENTRY | {"operator": "linear", "backend": "sgl_kernel", "batches": BATCHES},
        ENTRY | {"operator": "experts", "backend": "engine"},
    ],
}


def note(kind, value):
    with Path(f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps(value) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200)

    def reply(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(f"requests-{self.server.side}", request)
        fault, vllm = self.server.fault, self.path == "/v1/completions"
        count = request["max_tokens"] if vllm else request["sampling_params"]["max_new_tokens"]
        if fault == "refuses":
            self.reply(400, {"error": {"message": "the prompt is too long"}})
        elif fault == "quotes its arguments":
            self.reply(500, {"error": [" " * 250, *sys.argv[3:]]})
        elif not request.get("stream"):
            self.answer(vllm, count, str(request.get("prompt") or request.get("text")), fault)
        elif fault == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            self.stream("usage" if vllm else "meta_info", count, fault)

    def answer(self, vllm, count, prompt, fault):
        """A text begins with its concurrency and its number, such as "3.7"."""
        if fault == "needs three at once" and prompt.startswith("3."):
            self.server.three.wait(60)
        wrong = fault == "garbage" or fault == f"garbage for {prompt.split()[0]}"
        first = 100 if wrong else 0
        if fault == "NaN":
            self.reply(200, greedy(vllm, count, first, best=math.nan))
        else:
            self.reply(200, greedy(vllm, count - (fault == "answers in short"), first))

    def stream(self, key, count, fault):
        self.reply(200)
        for tokens in range(1, count + (fault != "stops early")):
            event = {key: {"completion_tokens": tokens}}
            event = {"error": "out of memory"} if fault == "fails midway" else event
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            time.sleep(600 if fault == "stalls" else 0.001)
        self.wfile.write(b"data: [DONE]\n\n")


def greedy(vllm, count, first, best=-1.0):
    top = [(first + rank, best - rank) for rank in range(20)]
    if vllm:
        step = {f"token_id:{token}": p for token, p in top}
        logprobs = {"tokens": [f"token_id:{first}"] * count, "top_logprobs": [step] * count}
        return {"choices": [{"logprobs": logprobs}]}
    step = [[p, token, None] for token, p in top]
    meta = {"output_token_logprobs": [step[0]] * count, "output_top_logprobs": [step] * count}
    return {"meta_info": meta}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    address, _ = parser.parse_known_args()
    side = "on" if os.environ["ROCM_MOE_PLUGIN"] == "1" else "off"
    faults = json.loads(os.environ.get("FAKE_SERVER", "{}"))
    fault = faults.get(side)
    if isinstance(fault, list):  # one for each start
        starts = Path("starts.jsonl")
        fault = fault[starts.read_text().count(f'"side": "{side}"') if starts.exists() else 0]
    command = ["sh", "-c", "trap '' INT; " * (fault == "stalls") + "exec sleep 600"]
    apart = {"preexec_fn": getattr(os, faults["worker"])} if "worker" in faults else {}
    worker = subprocess.Popen(command, **apart)
    variables = {
        k: v for k, v in os.environ.items() if k.startswith(("VLLM_", "HF_HUB_OFF", "ROCM_MOE_W"))
    }
    start = {"side": side, "argv": sys.argv[1:], "environ": variables}
    note("starts", start | {"pids": [os.getpid(), worker.pid]})
    for word in f"arguments: {sys.argv[1:]}, {os.environ.get('HF_TOKEN')}\n":
        print(end=word, flush=True)  # so that a secret comes in pieces
    if fault == "exits":
        sys.exit("no GPU has room for this model")
    if fault == "hangs":
        time.sleep(600)
    if side == "on" and fault != "has no plugin":
        race = {"unfinished": "the GPU is busy" if fault == "busy" else None}
        print("rocm-moe-plugin has run 7 of 9 races", flush=True)
        Path(os.environ["ROCM_MOE_REPORT"]).write_text(json.dumps(REPORT | {"race": race}))
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer((address.host, address.port), Handler)
    server.side, server.fault, server.three = side, fault, threading.Barrier(3)
    server.serve_forever()


if __name__ == "__main__":
    main()
