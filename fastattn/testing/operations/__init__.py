"""One entry for each public function, which is all that the generic checks know of it.

`fastattn check` runs each entry's cases, and `fastattn bench` times it. The tests sweep its example
with bad input, run it under each training stack, and judge it at random sizes. Importing this
imports Triton.
"""

from fastattn.testing.operations import (
    additive_attention,
    attention,
    cross_entropy,
    feed_forward,
    layer_norm,
    rotary,
    sdpa,
)

# Those whose cases take longest to compile come first, so that check's workers finish together.
OPERATIONS = {
    operation.function.__name__: operation
    for operation in (
        attention.OPERATION,
        attention.VARLEN,
        sdpa.OPERATION,
        additive_attention.OPERATION,
        feed_forward.OPERATION,
        feed_forward.GATED,
        layer_norm.OPERATION,
        layer_norm.RMS,
        rotary.OPERATION,
        cross_entropy.OPERATION,
    )
}
# What only a converted layer can ask of the kernels. These are checked, timed and swept too.
INNER_OPERATIONS = {
    operation.function.__name__: operation for operation in (feed_forward.PACKED, layer_norm.SCALED)
}
ALL_OPERATIONS = OPERATIONS | INNER_OPERATIONS
