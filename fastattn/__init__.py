"""Fused Triton kernels for attention models, as functions and drop-in `torch.nn` layers."""

from fastattn.backend import explain, use_backend

__version__ = "0.1.0"

__all__ = ["explain", "use_backend"]
