"""Each operation's inputs at any size, its work and its rivals. Importing this imports Triton."""

from fastattn.bench.operations import (
    additive_attention,
    attention,
    cross_entropy,
    feed_forward,
    layer_norm,
    rotary,
)

# By the names of `fastattn.testing.operations`, which has each function and its formula.
BENCHES = {
    "add_layer_norm": layer_norm.LAYER_NORM,
    "add_norm": layer_norm.SCALED,
    "add_rms_norm": layer_norm.RMS_NORM,
    "additive_attention": additive_attention.ADDITIVE,
    "apply_rotary": rotary.ROTARY,
    "attention": attention.ATTENTION,
    "feed_forward": feed_forward.FEED_FORWARD,
    "gated_feed_forward": feed_forward.GATED,
    "linear_cross_entropy": cross_entropy.CROSS_ENTROPY,
    "packed_feed_forward": feed_forward.PACKED,
    "scaled_dot_product_attention": attention.DROP_IN,
    "varlen_attention": attention.VARLEN,
}
