"""16-bit experts with gradients: two grouped GEMMs over the picks, sorted by expert."""
