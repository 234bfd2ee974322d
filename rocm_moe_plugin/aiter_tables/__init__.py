"""aiter's CSV tables: reading, linting, comparing and merging them. Needs no torch or pandas."""
