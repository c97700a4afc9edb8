"""Fused Triton kernels for attention models, as functions and drop-in `torch.nn` layers."""

from fastattn import functional, nn
from fastattn.backend import explain, use_backend
from fastattn.functional import (
    add_layer_norm,
    attention,
    feed_forward,
    scaled_dot_product_attention,
    varlen_attention,
)

__version__ = "0.1.0"

__all__ = [
    "add_layer_norm",
    "attention",
    "explain",
    "feed_forward",
    "functional",
    "nn",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]
