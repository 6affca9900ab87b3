"""Pickles from release 0.1.0 name `new_patched` in this module, so it stays."""

from warpnorm._patching.forward import new_patched

__all__ = ["new_patched"]
