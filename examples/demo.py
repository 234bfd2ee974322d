"""`make demo`: real vLLM on a small random FP8 MoE model, with the plugin off and on."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from testing.checkpoints import write_checkpoint
from testing.engine import ON, gap, run_engine

STEPS = 8


def main() -> None:
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        print("Making a two-layer DeepSeek-V3 with random FP8 weights.")
        model = write_checkpoint(root / "model", "deepseek")
        print(f"Running vLLM on {where}, with the plugin off and on: a minute or two.", flush=True)
        with ThreadPoolExecutor() as pool:
            started = {
                name: pool.submit(
                    run_engine, root / name, model, switches=on, steps=STEPS, greedy=1
                )
                for name, on in {"off": {}, "on": ON}.items()
            }
        runs = {name: run.result() for name, run in started.items()}

        print("\nThe start-up report, from vLLM's log:")
        for line in runs["on"].log.splitlines():
            if "planner.py" in line:
                print("   ", line.partition("] ")[2])
        print("\nGreedy tokens:")
        for name, run in runs.items():
            print(f"    plugin {name:3}", *run.result["greedy"]["tokens"])
        off, on = (torch.tensor(run.result["logprobs"]) for run in runs.values())

    print(f"\nOn the same {len(on)} steps of fixed token sequences:")
    print(f"    the likeliest token is the same in {(on.argmax(1) == off.argmax(1)).sum()}")
    print(f"    log-probabilities differ by {gap(on.tolist(), off.tolist()):.4f} on average")
    print("    (FP8 rounding alone can give 0.1; a weight read in the wrong layout gives over 1)")


if __name__ == "__main__":
    main()
