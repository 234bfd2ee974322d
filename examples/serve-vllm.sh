#!/usr/bin/env bash
# Serve a quantised MoE model with vLLM and the plugin. Options after the recipe go to `vllm serve`:
#   examples/serve-vllm.sh deepseek-tp8 --max-model-len 32768
set -euo pipefail

case "${1:-}" in
deepseek-tp8) recipe=(deepseek-ai/DeepSeek-V3 --tensor-parallel-size 8) ;;
deepseek-dp8) recipe=(deepseek-ai/DeepSeek-V3 --data-parallel-size 8 --enable-expert-parallel) ;;
minimax-tp4) recipe=(MiniMaxAI/MiniMax-M2.5 --tensor-parallel-size 4 --trust-remote-code) ;;
kimi-k2.5-tp8) recipe=(moonshotai/Kimi-K2.5 --tensor-parallel-size 8 --trust-remote-code) ;;
*)
    echo "usage: $0 deepseek-tp8|deepseek-dp8|minimax-tp4|kimi-k2.5-tp8 [vllm serve options]" >&2
    exit 2
    ;;
esac

# Where aiter does not run, on an MI250 say, set VLLM_ROCM_USE_AITER=0 and ROCM_MOE_PLUGIN=1.
export VLLM_ROCM_USE_AITER="${VLLM_ROCM_USE_AITER:-1}"
# Stop at start-up, and not fall back, if a hook is missing or a kernel fails its self-check.
export ROCM_MOE_STRICT="${ROCM_MOE_STRICT:-1}"

exec vllm serve "${recipe[@]}" "${@:2}"
