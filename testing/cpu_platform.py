"""A vLLM platform that runs the real engine, from its CUDA wheel, on CPU tensors.

It counts as out-of-tree, not as vLLM's CPU platform, so models get the routers, linear kernels
and compiler passes that they would on a GPU.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

from .plugins import scenario


class HarnessPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Triton's interpreter runs the GPU kernels as they are."""

    @classmethod
    def get_device_communicator_cls(cls):
        return "testing.cpu_communicator.GlooCommunicator"

    @classmethod
    def get_moe_backends(cls):
        from .cpu_kernels import TorchExperts

        return {"torch_experts": TorchExperts}

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CUDAGraphMode

        compilation = vllm_config.compilation_config
        mode = compilation.mode
        vllm_config.parallel_config.worker_cls = "testing.cpu_worker.HarnessWorker"
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.max_num_batched_tokens = tokens
        compilation.mode = mode  # vLLM's own backend, with its passes and its cache
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.compile_sizes = []
        compilation.ir_enable_torch_wrap = bool(scenario().get("gpu_graph"))
