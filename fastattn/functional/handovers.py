"""Where PyTorch's kernel is the faster, so that the `auto` backend hands the work over.

Each function returns the row's reason, or None to keep the call. The evidence is published, and
none of it is ours yet: a run in benchmarks/results/ replaces it.
"""

import torch
from torch import Tensor

# cuDNN leads Triton on an H100. In the FlashAttention-3 paper's charts, causal forward at head dim
# 128 and length 2k is 484 TFLOP/s against 323; in pytorch#137036, backward is 429 against 268.
DENSE_ATTENTION = "PyTorch is faster for attention with no mask and no dropout"
# Those charts start here. Below it, a layer keeps its one buffer for the gradients of Q, K and V.
STACKED_LENGTH = 512

# PyTorch's memory-efficient kernel makes a float32 product from three on tensor cores
# (OpMultiplyAddFastF32 in its gemm_kernel_utils.h), and cuBLAS has tuned ones. Ours are plain
# multiply-adds, for which NVIDIA rates an H100 at 67 TFLOP/s against about 490 in TF32.
STRICT_FLOAT32 = "PyTorch is faster for float32 products without TF32"

# At depth 512, Triton's product reached 76% of cuBLAS's speed, and 92% with TMA (triton#5726).
# That loss grows with the depth, while fusing saves one pass over the result whatever the depth.
WIDE_FEED_FORWARD = "cuBLAS and an elementwise kernel are faster for wide feed-forwards"
WIDE_DEPTH = 2048


def attention(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, causal: bool, diagonal: int,
    scale: float | None, dropout_p: float, *, stacked: bool, extras: tuple,
) -> str | None:  # fmt: skip
    """Any of `extras` that isn't None keeps the call, as does a float mask.

    PyTorch would need those spelled out as one dense mask, and it mishandles rows of `finfo.min`.
    """
    if any(extra is not None for extra in extras) or dropout_p == 1:
        return None
    if padding is not None and (causal or padding.dtype != torch.bool):
        return None
    if (causal and diagonal != 0) or (scale is not None and scale <= 0):
        return None
    if not _suit_pytorch(query, key, value):
        return None
    if query.dtype == torch.float32:
        return STRICT_FLOAT32 if _is_strict(query) and query.shape[1] == key.shape[1] else None
    short = stacked and min(query.shape[2], key.shape[2]) < STACKED_LENGTH
    return None if padding is not None or dropout_p > 0 or short else DENSE_ATTENTION


def _suit_pytorch(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Past these bounds its fused kernels fail, or leave the call to one that stores the scores."""
    batch, heads, _, dim = query.shape
    if dim % 8 or dim > 256 or value.shape[3] != dim or batch > 65535 or heads > 65535:
        return False
    for tensor in (query, key, value):
        *outer, inner = tensor.stride()
        if inner != 1 or any(step % 8 for step in outer):
            return False
        if not torch.compiler.is_compiling() and tensor.data_ptr() % 16:
            return False
    return True


def feed_forward_products(x: Tensor, out_width: int) -> str | None:
    if _is_strict(x):
        return STRICT_FLOAT32
    return WIDE_FEED_FORWARD if max(x.shape[-1], out_width) >= WIDE_DEPTH else None


def _is_strict(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and not allows_tf32()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


# What `torch.compiler.assume_constant_result` does, without importing the compiler. Compiled code
# is already guarded on the setting.
allows_tf32._dynamo_marked_constant = True  # type: ignore[attr-defined]
