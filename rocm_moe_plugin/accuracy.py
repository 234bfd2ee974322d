"""The former home of `worst_row_error`."""

from .self_check import worst_row_error

__all__ = ["worst_row_error"]
