"""The public functions. Each validates its arguments, casts for autocast and picks a backend."""

from fastattn.functional.additive_attention import additive_attention
from fastattn.functional.attention import attention, varlen_attention
from fastattn.functional.cross_entropy import linear_cross_entropy
from fastattn.functional.feed_forward import feed_forward, gated_feed_forward
from fastattn.functional.layer_norm import add_layer_norm, add_rms_norm
from fastattn.functional.rotary import apply_rotary
from fastattn.functional.sdpa import scaled_dot_product_attention

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "additive_attention",
    "apply_rotary",
    "attention",
    "feed_forward",
    "gated_feed_forward",
    "linear_cross_entropy",
    "scaled_dot_product_attention",
    "varlen_attention",
]
