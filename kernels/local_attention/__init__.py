"""Attention in which each query has a window of its own, and a program to walk it.

    call      the host's description of a call, and the kernels' own
    windows   where a query's window lies, and its softmax and Gaussian
    forward   the output in one launch, and the weights over the whole source in another
    backward  the gradients: first those that a query owns, then those that a key owns

Without `half_window` the window is the whole source, which is additive attention's decoder step.
No two queries share a tile, so there is no matrix product here: memory sets the pace.
"""

from fastattn.kernels.local_attention.backward import backward
from fastattn.kernels.local_attention.call import Call, Gradients, Saved
from fastattn.kernels.local_attention.forward import forward, write_weights

__all__ = ["Call", "Gradients", "Saved", "backward", "forward", "write_weights"]
