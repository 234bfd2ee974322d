"""The experts' Triton kernels."""
