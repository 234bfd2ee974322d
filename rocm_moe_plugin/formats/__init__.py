"""Weight formats: `spec` describes them without torch, and each has a module for its tensors."""
