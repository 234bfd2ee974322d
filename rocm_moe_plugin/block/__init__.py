"""A whole MoE block: gate GEMM, routing, routed and shared experts, and their sum."""
