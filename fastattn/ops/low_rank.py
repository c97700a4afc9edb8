"""The operator `fastattn::add_low_rank` and its backward.

Term `i` has `rank` rows of `a`, and `widths[i]` rows of `b`. It is added to so many columns of
`base`, from `starts[i]`. Backward keeps `x` and the narrow matrix, and draws the masks again.
"""

from math import prod
from typing import Any

from torch import Tensor

from fastattn.ops.registration import MaybeTensor, gradient_buffers, register


def _results(
    base: Tensor, x: Tensor, a: Tensor, b: Tensor, seed: MaybeTensor, dropout_p: float,
    scale: float, starts: list[int], widths: list[int], rounds: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The matmuls take the dtype of `x` if it `rounds`, as under autocast, and else that of `a`."""
    shape = prod(x.shape[:-1]), a.shape[0]
    return base.new_empty(base.shape), x.new_empty(shape, dtype=x.dtype if rounds else a.dtype)


def _forward(
    base: Tensor, x: Tensor, a: Tensor, b: Tensor, seed: MaybeTensor, dropout_p: float,
    scale: float, starts: list[int], widths: list[int], rounds: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from fastattn.kernels import low_rank
    from fastattn.kernels.common.matrices import as_matrix

    output, narrow = _results(base, x, a, b, seed, dropout_p, scale, starts, widths, rounds)
    low_rank.shrink(x, low_rank.a_side(a, len(starts), dropout_p, seed), narrow)
    low_rank.expand(narrow, low_rank.b_side(b, starts, widths, scale), base, as_matrix(output))
    return output, narrow


def _save(outputs: tuple, base: Tensor, x: Tensor, a: Tensor, b: Tensor, *options: Any) -> tuple:
    narrow = outputs[1] if b.requires_grad else None
    return x if a.requires_grad else None, a, b, narrow, *options


def _backward(
    grad_output: Tensor, x: MaybeTensor, a: Tensor, b: Tensor, narrow: MaybeTensor,
    seed: MaybeTensor, dropout_p: float, scale: float, starts: list[int], widths: list[int],
    rounds: bool, needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    from fastattn.kernels import low_rank
    from fastattn.kernels.common.matrices import as_matrix

    _, needs_x, needs_a, needs_b = needs
    grad = as_matrix(grad_output.contiguous())
    of_a = low_rank.a_side(a, len(starts), dropout_p, seed)
    of_b = low_rank.b_side(b, starts, widths, scale)
    grad_x = grad_a = grad_b = None
    if needs_b and narrow is not None:
        grad_b = low_rank.gradient(grad, narrow, of_b)
    if needs_x or needs_a:
        shape = grad.shape[0], a.shape[0]
        grad_narrow = grad.new_empty(shape, dtype=grad.dtype if rounds else a.dtype)
        low_rank.shrink(grad, of_b, grad_narrow)
    if needs_a and x is not None:
        grad_a = low_rank.gradient(x, grad_narrow, of_a)
    if needs_x:
        grad_x = grad.new_empty((*grad_output.shape[:-1], a.shape[1]))
        low_rank.expand(grad_narrow, of_a, None, as_matrix(grad_x))
    return None, grad_x, grad_a, grad_b


def _backward_fake(grad: Tensor, x: MaybeTensor, a: Tensor, b: Tensor, *rest: Any) -> tuple:
    _, needs_x, *needs = rest[-1]
    grad_x = grad.new_empty((*grad.shape[:-1], a.shape[1])) if needs_x else None
    return None, grad_x, *gradient_buffers((a, b), needs)


def _forward_flops(base: Tensor, x: Tensor, a: Tensor, b: Tensor, *_: Any) -> int:
    return 2 * prod(x.shape[:-1]) * (a.numel() + b.numel())


def _backward_flops(grad: Tensor, x: MaybeTensor, a: Tensor, b: Tensor, *rest: Any) -> int:
    _, needs_x, needs_a, needs_b = rest[-1]
    multiplies = (needs_x + needs_a) * a.numel() + ((needs_x or needs_a) + needs_b) * b.numel()
    return 2 * prod(grad.shape[:-1]) * multiplies


add_low_rank = register(
    "add_low_rank",
    forward=_forward,
    forward_fake=_results,
    backward=_backward,
    backward_fake=_backward_fake,
    save=_save,
    forward_flops=_forward_flops,
    backward_flops=_backward_flops,
    adds_first=True,
)
