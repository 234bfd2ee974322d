"""Running the experts of a Hugging Face transformers model on our kernels."""

__all__ = ["register"]


def register() -> None:
    """Make `experts_implementation="rocm_moe"` available to transformers' MoE models."""
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError(f"register() needs transformers 5 and torch: {error}") from error
    from .experts import experts_forward

    ALL_EXPERTS_FUNCTIONS.register("rocm_moe", experts_forward)
