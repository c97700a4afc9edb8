"""One family of attention kernels, built from shared pieces.

    call      the host's description of a call, and the kernels' own
    tiles     tile sizes by GPU
    grid      which tile of which head each program owns
    rows      which sequence, queries and keys a tile holds, and how their rows are read
    ranges    which tiles a program visits, and which of them need no mask
    masks     scores, with every bias and mask applied
    softmax   the online softmax, and the weights recomputed from its statistics
    gradients one tile of the scores' gradient
    gaps      the rows of no packed sequence, and those of a sequence that is wrong
    delta     the mean that the softmax's gradient subtracts from each row

and the kernels: forward (with decode's merge), weights, and those that backward launches. An option
that is off is None or a constant in the kernels' arguments, so it costs no instruction.
"""

from fastattn.kernels.attention.backward import Gradients, backward
from fastattn.kernels.attention.call import Call
from fastattn.kernels.attention.forward import forward
from fastattn.kernels.attention.weights import write_weights

__all__ = ["Call", "Gradients", "backward", "forward", "write_weights"]
