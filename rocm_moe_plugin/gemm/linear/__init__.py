"""The FP8 block-scale linear."""
