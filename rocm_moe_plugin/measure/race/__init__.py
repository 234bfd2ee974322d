"""The start-up race: our kernels against the engine's, on the layers that it has loaded."""
