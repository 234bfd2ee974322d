"""Timing kernels against each other: the start-up race, `tune`, and their files."""
