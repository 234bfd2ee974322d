# A ROCm vLLM serving image with the plugin in it. From the repository's root:
#   docker build -f examples/Dockerfile -t vllm-rocm-moe .
#   docker run --rm --device /dev/kfd --device /dev/dri --group-add video --ipc host -p 8000:8000 \
#       -v ~/.cache/huggingface:/root/.cache/huggingface vllm-rocm-moe deepseek-tp8
# Pass --build-arg BASE=IMAGE for any other ROCm image of vLLM 0.26 to 0.36.
ARG BASE=vllm/vllm-openai-rocm:v0.36.0
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /tmp/rocm-moe-plugin/
COPY rocm_moe_plugin /tmp/rocm-moe-plugin/rocm_moe_plugin
# The image has all that the package requires, so its torch, Triton and aiter stay as they are.
RUN python3 -m pip install --no-cache-dir /tmp/rocm-moe-plugin && rm -r /tmp/rocm-moe-plugin

COPY --chmod=755 examples/serve-vllm.sh /usr/local/bin/serve-vllm
ENTRYPOINT ["serve-vllm"]
