"""The released home of these names, which `formats.layout` defines."""

from ..formats.layout import shuffle, unshuffle

__all__ = ["shuffle", "unshuffle"]
