"""Running real SGLang without a GPU."""
