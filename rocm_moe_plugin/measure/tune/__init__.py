"""The search behind `rocm-moe tune`."""
