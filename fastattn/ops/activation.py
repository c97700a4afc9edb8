"""The operator `fastattn::activation` and its backward: what a feed-forward does between its linear
maps, `dropout(activation(pre) * up)`, for one whose linear maps are more than matmuls.

Backward keeps what a whole feed-forward's does. The tensors are (tokens, hidden).
"""

from typing import Any

from torch import Tensor

from fastattn.ops.registration import MaybeTensor, gradient_buffers, register


def _forward(
    pre: Tensor, up: MaybeTensor, seed: MaybeTensor, dropout_p: float, activation: str
) -> tuple[Tensor, MaybeTensor]:
    """An operator with one result would not return a tuple."""
    from fastattn.kernels import feed_forward

    epilogue = feed_forward.Epilogue(activation, dropout_p, seed, False, up is not None, None)
    return feed_forward.epilogue_alone(pre, up, epilogue), None


def _save(
    outputs: tuple, pre: Tensor, up: MaybeTensor, seed: MaybeTensor, dropout_p: float,
    activation: str,
) -> tuple:  # fmt: skip
    kept = outputs[0] if activation == "relu" and up is None else pre
    return kept, up, seed, dropout_p, activation


def _backward(
    grad: Tensor, kept: Tensor, up: MaybeTensor, seed: MaybeTensor, dropout_p: float,
    activation: str, needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor]:  # fmt: skip
    from fastattn.kernels import feed_forward

    epilogue = feed_forward.Epilogue(activation, dropout_p, seed, False, up is not None, None)
    gradients = gradient_buffers((kept, up), needs)
    feed_forward.backward(
        grad, None, kept, up, epilogue, grad_linears=gradients, grad_biases=(), needs_hidden=False
    )
    return gradients


def _no_matmuls(*_: Any) -> int:
    return 0


activation = register(
    "activation",
    forward=_forward,
    forward_fake=lambda pre, *_: (pre.new_empty(pre.shape), None),
    backward=_backward,
    backward_fake=lambda _, kept, up, *rest: gradient_buffers((kept, up), rest[-1]),
    save=_save,
    forward_flops=_no_matmuls,
    backward_flops=_no_matmuls,
    is_cheap=True,
)
