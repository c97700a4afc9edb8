"""Every property, and how one case of it runs."""

import torch

from fastattn.plans.plan import forget
from fastattn.testing.operations import ALL_OPERATIONS
from tests.properties import attention, drop_ins, entries, plans, rnn_attention, rotary, rowwise

# With the number of its seeded cases, which is also its share of a campaign.
PROPERTIES = {
    attention.attention: 40,
    attention.varlen_attention: 10,
    attention.scaled_dot_product_attention: 8,
    rowwise.add_layer_norm: 16,
    rowwise.add_rms_norm: 8,
    rotary.apply_rotary: 8,
    rotary.rotated_heads: 6,
    rowwise.add_norm: 8,
    rowwise.feed_forward: 16,
    rowwise.gated_feed_forward: 8,
    rowwise.packed_feed_forward: 6,
    rowwise.linear_cross_entropy: 16,
    rnn_attention.additive_attention: 10,
    rnn_attention.local_attention: 10,
    rnn_attention.rnn_layers: 6,
    drop_ins.multihead_attention: 16,
    drop_ins.transformer_layers: 8,
    drop_ins.transformer_stacks: 4,
    plans.plans_and_operators: 6,
    **{entries.property_of(name): 2 for name in ALL_OPERATIONS},
}


def run_case(check, choices):
    forget()  # a case may patch the tiles
    draw(check, choices)


def draw(check, choices):
    """A case on the values that it chooses, with whatever plans are traced by now."""
    torch.manual_seed(choices.number("values", 0, 2**16))
    check(choices)
