"""Hugging Face transformers. Nothing here imports it before it is needed.

`fastattn.convert` fuses whole layers of the families that it knows:

    families  each family's classes, and its layers as `Block`s
    reader    what a layer's modules are to a `Block`, and whether they match at all
    classes   the subclasses that stand in for transformers' own
    convert   giving a model those classes, and taking them back
    stacks    an encoder or a decoder reads its masks once
    tokens    which positions it then computes, if it unpads
    blind     what a query that sees no key gets
    layers    a layer's call, on those or on its own arguments
    cache     attention against transformers' caches
    heads     a language-model head's labels, and its fused loss
    outputs   what that returns in place of stock's outputs

`register()` serves any other model, with attention alone:

    interface  `attn_implementation="fastattn"`
    masks      the masks that it asks for
"""

from fastattn.integrations.transformers.interface import register

__all__ = ["register"]
