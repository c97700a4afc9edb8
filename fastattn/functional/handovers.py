"""Where PyTorch's kernel is the faster, so that the `auto` backend hands the work over.

Each function returns the reason for handing over, or None to keep the call. The rules rest on
others' published measurements, and on no run in benchmarks/results/. `fastattn tune` replaces them
by what it measures.

These stay on our kernels: decoding, misaligned calls, and those that torch would give to its
unfused math backend. So do those that it would give to cuDNN, unless their shapes are known to
repeat.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fastattn import internals, tuning
from fastattn.internals import constant_for_dynamo
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import assumed, wants_gradient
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
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, *, causal: bool,
    diagonal: int, scale: float | None, dropout_p: float, stacked: bool, extras: tuple,
    is_fixed: bool = False,
) -> str | None:  # fmt: skip
    """Any of `extras` that isn't None keeps the call, as does a float mask.

    PyTorch would need those spelled out as one dense mask, and it mishandles rows of `finfo.min`.
    `is_fixed` says that the model has no other lengths.
    """
    if any(extra is not None for extra in extras) or dropout_p == 1:
        return None
    if padding is not None and (causal or padding.dtype != torch.bool):
        return None
    if (causal and not surely(diagonal == 0)) or (scale is not None and scale <= 0):
        return None
    queries, keys = query.shape[2], key.shape[2]
    if query.dtype == torch.float32:
        if not _is_strict(query, "attention") or query.shape[1] != key.shape[1]:
            return None
    elif padding is not None or dropout_p > 0:
        return None
    elif not _is_long(query, key, stacked):
        return None
    if _may_be_decoding(queries, keys) or not _suit_pytorch(query, key, value):
        return None
    backend = pytorchs_backend(query, key, value, causal, dropout_p)
    if backend == SDPBackend.MATH:
        return None
    if backend == SDPBackend.CUDNN_ATTENTION and not (is_fixed or _shapes_repeat(query, key)):
        return None
    return STRICT_FLOAT32 if query.dtype == torch.float32 else DENSE_ATTENTION


def _is_long(query: Tensor, key: Tensor, stacked: bool) -> bool:
    width = 64 if query.shape[3] <= 64 else 128 if query.shape[3] <= 128 else 256
    least = tuning.setting(query.device, f"handover attention d{width}", STACKED_LENGTH * stacked)
    if not least:
        return least is not None
    return surely(query.shape[2] >= least) and surely(key.shape[2] >= least)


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
    return assumed(internals.cudnn_benchmark)


def pytorchs_backend(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout_p: float
) -> SDPBackend:
    """The backend that PyTorch would pick. Compiled code can't ask, and assumes the worst."""
    grouped = bool(query.shape[1] != key.shape[1])
    if type(query) is TracedTensor:
        like = query.device, query.dtype, wants_gradient(query, key, value)
        return assumed(_backend_for, *like, query.shape, key.shape, causal, dropout_p > 0)
    if not torch.compiler.is_compiling():
        call = query, key, value, None, dropout_p, causal
        return SDPBackend(internals.fused_sdp_choice(*call, enable_gqa=grouped))
    # Only FlashAttention takes grouped heads on every GPU, and only within these bounds.
    square = surely(query.shape[2] == key.shape[2])
    if not _fused_backends_are_on() or (
        grouped and (query.shape[3] > 192 or (causal and not square))
    ):
        return SDPBackend.MATH
    if query.dtype != torch.float32 and query.is_cuda and _prefers_cudnn(query.device.index):
        return SDPBackend.CUDNN_ATTENTION
    return SDPBackend.EFFICIENT_ATTENTION


def _backend_for(
    device: torch.device, dtype: torch.dtype, trains: bool, query_shape: tuple, key_shape: tuple,
    causal: bool, drops: bool,
) -> SDPBackend:  # fmt: skip
    """A plan asks before each call, since the answer follows sizes and many settings of torch's."""
    row = torch.empty(query_shape[3], dtype=dtype, device=device, requires_grad=trains)
    query, key = row.expand(query_shape), row.expand(key_shape)
    return pytorchs_backend(query, key, key, causal, 0.5 * drops)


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
    if _is_strict(x, "feed_forward"):
        return STRICT_FLOAT32
    least = tuning.setting(x.device, "handover feed_forward", WIDE_DEPTH)
    is_wide = least is not None and (x.shape[-1] >= least or out_width >= least)
    return WIDE_FEED_FORWARD if is_wide else None


def _is_strict(tensor: Tensor, op: str) -> bool:
    """Whether these are float32 matmuls without TF32, and PyTorch's are the faster."""
    is_strict = tensor.dtype == torch.float32 and not allows_tf32()
    return is_strict and tuning.setting(tensor.device, f"handover float32 {op}", True)


# Compiled code is already guarded on TF32, and keeps the attention backends that it was compiled
# with.


@constant_for_dynamo
def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@constant_for_dynamo
def _fused_backends_are_on() -> bool:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()


@constant_for_dynamo
def _prefers_cudnn(device: int) -> bool:
    from_hopper = torch.cuda.get_device_properties(device).major >= 9
    return from_hopper and torch.backends.cuda.cudnn_sdp_enabled()
