#!/usr/bin/env bash
# Serve a quantised MoE model with SGLang and the plugin. Options after the model go to SGLang:
#   examples/serve-sglang.sh MiniMaxAI/MiniMax-M2.5 --tp-size 4 --trust-remote-code
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: $0 MODEL [sglang serve options]" >&2
    exit 2
fi

# Where aiter does not run, on a Radeon say, set SGLANG_USE_AITER=0 and ROCM_MOE_PLUGIN=1.
export SGLANG_USE_AITER="${SGLANG_USE_AITER:-1}"
# Stop at start-up, and not fall back, if a hook is missing or a kernel fails its self-check.
export ROCM_MOE_STRICT="${ROCM_MOE_STRICT:-1}"

exec sglang serve --model-path "$@"
