"""The Triton code that operators share, and its launch settings. Nothing here imports torch."""
