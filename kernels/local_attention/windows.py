"""Where a query's window lies, and the weights within it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.common.activations import LOG2_E, shifted_exp
from fastattn.kernels.common.views import View, across, decode_size, locate
from fastattn.kernels.local_attention.call import Problem, Saved

FAR = tl.constexpr(2.0**30)  # past every source, and still an int32 with a window added


class Window(NamedTuple):
    """The window of one query, or of a vector of them."""

    batch: Any
    query: Any
    row: Any  # the query's number in the whole batch
    start: Any
    end: Any
    centre: Any  # of the Gaussian


@triton.jit
def open_window(problem: Problem, batch: tl.tensor, query: tl.tensor) -> Window:
    start, end, centre = tl.zeros_like(query), decode_size(problem.keys), 0.0
    if problem.lengths is not None:
        length = tl.load(problem.lengths.pointer + across(problem.lengths, batch))
        end = tl.minimum(tl.maximum(length, 0), end).to(tl.int32)
    if problem.half_window is not None:
        if problem.centres is not None:
            centre = tl.load(locate(problem.centres, 0, 0, batch) + across(problem.centres, query))
            # A NaN centre gets an arbitrary window, so that the NaN reaches the output.
            middle = tl.floor(tl.where(centre == centre, centre, 0.0))
            middle = tl.minimum(tl.maximum(middle, -FAR), FAR).to(tl.int32)
        else:
            first = decode_size(problem.step)
            if problem.steps is not None:
                step = tl.load(problem.steps.pointer + across(problem.steps, batch))
                first += tl.minimum(tl.maximum(step, 0), end).to(tl.int32)
            middle = tl.minimum(first + query, end - 1)
        start = tl.maximum(middle - decode_size(problem.half_window), 0)
        end = tl.minimum(middle + decode_size(problem.half_window) + 1, end)
    row = batch.to(tl.int64) * decode_size(problem.queries) + query
    return Window(batch, query, row, start, end, centre)


@triton.jit
def window_of_row(problem: Problem, row: tl.tensor) -> Window:
    return open_window(
        problem, row // decode_size(problem.queries), row % decode_size(problem.queries)
    )


@triton.jit
def covers(window: Window, positions: tl.tensor) -> tl.tensor:
    return (positions >= window.start) & (positions < window.end)


@triton.jit
def unpadded(
    problem: Problem, batch: tl.tensor, positions: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Those of the `valid` positions that are not padding."""
    if problem.padding is not None:
        flags = locate(problem.padding, 0, 0, batch) + across(problem.padding, positions)
        valid &= tl.load(flags, valid, other=1) == 0
    return valid


@triton.jit
def slots(problem: Problem, window: Window, positions: tl.tensor) -> tl.tensor:
    """The offsets of source positions in a buffer shaped like the saved scores."""
    return window.row * decode_size(problem.span) + (positions - window.start)


@triton.jit
def gaussian(problem: Problem, window: Window, positions: tl.tensor) -> tl.tensor:
    bell = 1.0
    if problem.centres is not None:
        distance = positions - window.centre
        bell = tl.exp2(distance * distance * (problem.sharpness * -LOG2_E))
    return bell


@triton.jit
def normaliser(row_sum: tl.tensor) -> tl.tensor:
    return tl.where(row_sum == 0, 0.0, tl.div_rn(1.0, row_sum))


@triton.jit
def widened(problem: Problem, x: tl.tensor) -> tl.tensor:
    """Cast up for the mean that the softmax's backward subtracts. Where one key has nearly all the
    weight that subtraction cancels, so the mean needs more bits than the inputs have."""
    return x.to(tl.float64 if problem.query.pointer.dtype.element_ty == tl.float32 else tl.float32)


@triton.jit
def weighted_mean(terms: tl.tensor, softmax: tl.tensor) -> tl.tensor:
    """Divides by the softmax's sum, since a recomputed softmax sums to 1 only up to rounding."""
    total = tl.sum(softmax, 0)
    return tl.sum(terms, 0) / tl.where(total == 0, 1.0, total)


@triton.jit
def load_softmax(problem: Problem, saved: Saved, window: Window, positions: tl.tensor) -> tuple:
    """The softmax at these positions, recomputed from the saved scores, and which were attended."""
    pointers = saved.scores + slots(problem, window, positions)
    scores = tl.load(pointers, covers(window, positions), other=-float("inf"))
    statistics = saved.statistics + 2 * window.row
    softmax = shifted_exp(scores, tl.load(statistics)) * tl.load(statistics + 1)
    return softmax, scores != -float("inf")


@triton.jit
def load_by_key(
    tensor: View | None, window: Window, positions: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """From the query's row of a (batch, queries, keys) tensor. None stands for zeros."""
    entries = tl.zeros(positions.shape, tl.float32)
    if tensor is not None:
        pointers = locate(tensor, 0, window.batch, window.query) + across(tensor, positions)
        entries = tl.load(pointers, real, other=0.0).to(tl.float32)
    return entries
