"""A stack's layers as CUDA graphs, one for each pass, behind an ordinary autograd node.

buckets  the few shapes that calls are rounded up to, and the copies into those
capture  all that speaks to CUDA
graph    the passes of one bucket, and their node
cache    a stack's graphs: which call gets one, and how many there may be
"""
