"""Fused Triton kernels for attention models, as functions and drop-in `torch.nn` layers."""

from fastattn import functional, integrations, models, nn, stored
from fastattn.backend import explain, use_backend
from fastattn.comparison import Comparison, compare
from fastattn.conversion import convert, revert
from fastattn.functional import (
    add_layer_norm,
    add_rms_norm,
    additive_attention,
    apply_rotary,
    attention,
    feed_forward,
    gated_feed_forward,
    linear_cross_entropy,
    scaled_dot_product_attention,
    varlen_attention,
)
from fastattn.plot import plot_attention

__version__ = "0.3.0"

__all__ = [
    "Comparison",
    "add_layer_norm",
    "add_rms_norm",
    "additive_attention",
    "apply_rotary",
    "attention",
    "compare",
    "convert",
    "explain",
    "feed_forward",
    "functional",
    "gated_feed_forward",
    "integrations",
    "linear_cross_entropy",
    "models",
    "nn",
    "plot_attention",
    "revert",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]

stored.install()
