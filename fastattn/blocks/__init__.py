"""A layer as data, and the ways to run it. Nothing here knows a model family's attribute names.

block      `Block`: what a layer is
guards     whether a module may be fused, and whether a layer has changed since it was described
batch      `Batch`: what a stack's layers all attend under
parts      torch's norms and dropouts as parts of a block
weights    fetching the weights that a block names
stack      the driver, which packs, runs a stack's layers and unpacks
graphs     a stack's layers as CUDA graphs
layer      a module beside its block, which runs as one plan where it can
runner     a block op by op
stacking   one matmul for Q, K and V that are separate modules
precision  the casts of autocast, as a plan makes them
stream     the residual stream and its norms
linear     a matmul by a whole, packed or transposed weight
attention  the attention sublayer
native     torch's own inference operators, for the CPU
packing    a padded batch's real tokens
masks      reading masks, and spelling them out
sharded    what FSDP and tensor parallelism make of a module
"""
