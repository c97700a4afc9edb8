"""Reads a layer by what it computes. Nothing here knows a model's name.

A layer is traced on a copy, cut at its residual sums, and named piece by piece as a `Block`. That
is verified against the layer's own code, and guarded. Whatever isn't understood keeps its code.

watch      where a module asks for its reading, and learns that it has changed
layers     the steps of one reading, in order
forms      a call as data: what a reading is for
copies     a hook-free copy with stand-in weights
symbols    sizes and rates that notice what is done with them
caches     a stand-in for transformers' caches
graph      the operators of one call
trace      recording them
cut        a graph as sublayers
attention  an attention's matmuls and masks
heads      how its heads are laid out
pieces     linears, norms, activations and rotations, named by probes
assemble   the block, beside its masks and what it returns
replay     what a layer computes beside its hidden states, as a function
reading    the result, and how it runs a call
verify     that against the layer's own code
state      what counts as an attribute's state
guards     what a reading depended on
inputs     arguments for the copy

A model of transformers' is read in the same way, round its layers:

usual      the form of a call, before there is one
outline    a trace in which each layer is one node
stacks     a loop over layers, and what its masks mean
losses     a language model's head
"""
