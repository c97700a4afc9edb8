"""Where PyTorch's kernel is the faster, so that the `auto` backend hands the work over.

Each function returns the reason for handing over, or None to keep the call. The rules rest on
others' published measurements, and on no run in benchmarks/results/.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fastattn.reference.tracing import is_static, surely

# cuDNN leads Triton on an H100. In the FlashAttention-3 paper's charts, causal forward at head dim
# 128 and length 2k is 484 TFLOP/s against 323; in pytorch#137036, backward is 429 against 268.
DENSE_ATTENTION = "PyTorch is faster for attention with no mask and no dropout"
# Those charts start here. Below it, a layer keeps its one buffer for the gradients of Q, K and V.
STACKED_LENGTH = 512
# So few queries against a longer cache are decoding, which has a kernel of its own.
DECODING_QUERIES = 16

# PyTorch's memory-efficient kernel makes a float32 matmul from three on tensor cores
# (OpMultiplyAddFastF32 in its gemm_kernel_utils.h), and cuBLAS has tuned ones. Ours are plain
# multiply-adds, for which NVIDIA rates an H100 at 67 TFLOP/s against about 490 in TF32.
STRICT_FLOAT32 = "PyTorch is faster for float32 matmuls without TF32"

# At depth 512, Triton's matmul reached 76% of cuBLAS's speed, and 92% with TMA (triton#5726).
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
    if (causal and not surely(diagonal == 0)) or (scale is not None and scale <= 0):
        return None
    queries, keys = query.shape[2], key.shape[2]
    if query.dtype == torch.float32:
        if not _is_strict(query) or query.shape[1] != key.shape[1]:
            return None
    elif padding is not None or dropout_p > 0:
        return None
    elif stacked and not (surely(queries >= STACKED_LENGTH) and surely(keys >= STACKED_LENGTH)):
        return None
    if _may_be_decoding(queries, keys) or not _suit_pytorch(query, key, value):
        return None
    backend = _pytorchs_backend(query, key, value, causal, dropout_p)
    if backend == SDPBackend.MATH:
        return None
    if backend == SDPBackend.CUDNN_ATTENTION and not _shapes_repeat(query, key):
        return None
    return STRICT_FLOAT32 if query.dtype == torch.float32 else DENSE_ATTENTION


def _may_be_decoding(queries: int, keys: int) -> bool:
    if surely(queries > DECODING_QUERIES):
        return False
    return not (surely(queries >= keys) and surely(queries > 1))


def _shapes_repeat(query: Tensor, key: Tensor) -> bool:
    """cuDNN builds a plan for each new shape, which takes far longer than a call.

    `cudnn.benchmark` is how a program tells torch that its shapes are fixed. Counting the shapes
    seen won't do: a checkpoint's recomputation must take the same path as its forward pass.
    """
    if torch.compiler.is_compiling():
        return is_static(*query.shape, *key.shape)
    return torch.backends.cudnn.benchmark


def _pytorchs_backend(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout_p: float
) -> SDPBackend:
    """The backend that PyTorch would pick. Compiled code can't ask, and assumes the worst."""
    grouped = bool(query.shape[1] != key.shape[1])
    if not torch.compiler.is_compiling():
        return SDPBackend(
            torch._fused_sdp_choice(query, key, value, None, dropout_p, causal, enable_gqa=grouped)
        )
    # Only FlashAttention takes grouped heads on every GPU, and only within these bounds.
    square = surely(query.shape[2] == key.shape[2])
    if not _fused_backends_are_on() or (
        grouped and (query.shape[3] > 192 or (causal and not square))
    ):
        return SDPBackend.MATH
    if query.dtype != torch.float32 and query.is_cuda and _prefers_cudnn(query.device.index):
        return SDPBackend.CUDNN_ATTENTION
    return SDPBackend.EFFICIENT_ATTENTION


def _suit_pytorch(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Past these bounds its fused kernels fail, or copy their inputs."""
    batch, heads, _, dim = query.shape
    if dim % 8 or dim > 256 or value.shape[3] != dim or not surely(batch <= 65535) or heads > 65535:
        return False
    for tensor in (query, key, value):
        *outer, inner = tensor.stride()
        if inner != 1 or not all(surely(step % 8 == 0) for step in outer):
            return False
        if not torch.compiler.is_compiling() and tensor.data_ptr() % 16:
            return False
    return True


def feed_forward_matmuls(x: Tensor, out_width: int) -> str | None:
    if _is_strict(x):
        return STRICT_FLOAT32
    return WIDE_FEED_FORWARD if max(x.shape[-1], out_width) >= WIDE_DEPTH else None


def _is_strict(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and not allows_tf32()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _fused_backends_are_on() -> bool:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()


def _prefers_cudnn(device: int) -> bool:
    from_hopper = torch.cuda.get_device_properties(device).major >= 9
    return from_hopper and torch.backends.cuda.cudnn_sdp_enabled()


# What `torch.compiler.assume_constant_result` does, without importing the compiler. Compiled code
# is already guarded on TF32, and keeps the attention backends that it was compiled with.
for _setting in (allows_tf32, _fused_backends_are_on, _prefers_cudnn):
    _setting._dynamo_marked_constant = True  # type: ignore[union-attr]
