"""A trained model: downloading it, quantising it and serving it."""
