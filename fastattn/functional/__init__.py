"""The public functions. Each validates its arguments, casts for autocast and picks a backend.

All take any strides. The norms, the feed-forwards and the loss copy an input whose leading axes no
single stride steps through, such as a transposed batch and length. Dropout applies whenever
`dropout_p` is above 0.

A mask or lengths may be edited between forward and backward, or made in inference mode: the
kernels' backward keeps a copy of their stored elements, which takes one launch for each. It keeps
the original where torch does, and an edit then raises. That goes for the loss's targets,
`cu_seqlens`, a bias that needs a gradient, and a bias that torch's fused attention would take as it
is: in the query's dtype, over a multiple of 8 keys, with no padding mask and no weights returned.
"""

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
