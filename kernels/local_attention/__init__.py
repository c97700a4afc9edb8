"""Attention in which each query has its own window of keys, and its own program.

    call      the host's description of a call, and the kernels' own
    windows   where a query's window lies, and its softmax and Gaussian
    forward   the output in one launch, and the weights over the whole source in another
    backward  the gradients: first those that a query owns, then those that a key owns
    factors   the keys' and values' gradients, made once for all of a decoder's steps

Without `half_window` the window is the whole source, which is a global decoder step.
No two queries share a tile, so there is no matmul here, and the kernels are memory-bound.
"""

from fastattn.kernels.local_attention.backward import backward
from fastattn.kernels.local_attention.call import Call, Gradients, Saved
from fastattn.kernels.local_attention.forward import forward, write_weights

__all__ = ["Call", "Gradients", "Saved", "backward", "forward", "write_weights"]
