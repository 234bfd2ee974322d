"""vLLM's GPU worker, noting how much memory is taken when it sizes the KV cache."""

import gc
import json
from pathlib import Path

import torch
from vllm.v1.worker.gpu_worker import Worker


class MemoryNotingWorker(Worker):
    def determine_available_memory(self):
        torch._C._cuda_clearCublasWorkspaces()  # the model's first GEMM would allocate the same
        gc.collect()  # as vLLM does before it measures
        torch.cuda.empty_cache()
        held = {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
        }
        Path("memory.json").write_text(json.dumps(held))
        return super().determine_available_memory()
