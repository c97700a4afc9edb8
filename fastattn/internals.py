"""Every private name of torch and Triton that fastattn uses: check this file on each new release.

Most are bound to a plain name, which costs a call nothing, and which `torch.compile` knows as it
knows the original. `tests/test_internals.py` fails on a private name that isn't here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _device, _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable)

_aten = torch.ops.aten
_guards: Any = _C._dynamo.guards

# These are read, overridden or patched in place, under their own names: a module's attributes as
# any subclass would use them, and Triton's because `import fastattn` must not import it.
IN_PLACE = {
    "torch.nn.Module": (
        "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks",
        "_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_compiled_call_impl",
        "_apply", "_slow_forward",
    ),
    "torch.nn.MultiheadAttention": ("_qkv_same_embed_dim", "_reset_parameters"),
    "torch.nn.TransformerDecoderLayer": ("_sa_block", "_mha_block", "_ff_block"),
    "torch.nn.DataParallel's replicas": ("_is_replica", "_former_parameters"),
    "torch.compile's modules": ("_orig_mod",),
    "triton.runtime.build": ("_build",),
    "triton.runtime.interpreter": (
        "_get_np_dtype", "_implicit_cvt", "_patch_lang", "_patch_lang_tensor",
    ),
}  # fmt: skip


# Modes and transforms

TorchDispatchMode = _python_dispatch.TorchDispatchMode
DeviceContext = _device.DeviceContext  # the function mode of `with torch.device(...)`
dispatch_mode_count = _C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
dispatch_mode = _C._get_dispatch_mode  # of one of the next two keys
FAKE_MODE = _C._TorchDispatchModeKey.FAKE
PROXY_MODE = _C._TorchDispatchModeKey.PROXY
has_function_mode = _C._is_torch_function_mode_enabled
function_modes = torch.overrides._get_current_function_mode_stack
has_functorch_transform = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing


def running_flop_counters() -> list[Any]:
    from torch.utils.flop_counter import _FlopCounterMode  # late: it imports Triton

    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return [mode.counter for mode in modes if isinstance(mode, _FlopCounterMode)]


# Settings

is_any_autocast_enabled = _C._is_any_autocast_enabled
DisableAutocast = _C._DisableAutocast
is_deterministic = _C._get_deterministic_algorithms
cudnn_benchmark = _C._get_cudnn_benchmark
fp32_precision = _C._get_fp32_precision_getter  # of a backend and an operation


# Autograd

set_grad_enabled = _C._set_grad_enabled
graph_task_id = _C._current_graph_task_id  # -1 outside a backward pass
saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
is_forward_grad_enabled = _C._is_fwd_grad_enabled


def has_dual_level() -> bool:
    """Whether forward-mode autograd is running."""
    return forward_ad._current_level >= 0


def node_class(function: type[torch.autograd.Function]) -> Any:
    """The class of the graph's nodes, whose `apply` is what the engine calls."""
    return function._backward_cls


# The compiler

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
FunctionalTensor = functional_tensor.FunctionalTensor
dict_version: Callable[[dict], int] = _guards.dict_version  # it changes with a write to the dict


def layout_guard(*tensors: Tensor) -> Callable[..., bool]:
    """The check that compiled code makes of its tensors, in one call: whether others have the same
    classes, sizes, strides, dtypes, devices and `requires_grad`, and the thread the same dispatch
    keys, which show autocast, `torch.func` and `torch.jit.trace`. A tensor given twice fails it."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # in 2.11, `is_exporting()` is True when compiling too


def constant_for_dynamo(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def recompiling_at_most(times: int) -> Any:
    """A context in which Dynamo raises past this limit, where it would fall back to eager code."""
    from torch._dynamo import config  # late: it is slow to import

    return config.patch(recompile_limit=times, fail_on_recompile_limit_hit=True)


def donated_buffers(enabled: bool) -> AbstractContextManager:
    """Whether a backward pass that is compiled in this block may overwrite what forward saved."""
    from torch._functorch import config

    return config.patch(donated_buffer=enabled)


# Tensors

reinterpret = _guards._reinterpret_tensor  # (tensor, shape, strides, further offset)
EMPTY_STRIDED = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
has_storage = _C._has_storage
is_zero_tensor = Tensor._is_zerotensor
is_batched = _C._functorch.is_batchedtensor
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
tolist = _C.TensorBase.tolist  # even while `Tensor.tolist` is patched
unsafe_view = _aten._unsafe_view
foreach_mul = torch._foreach_mul
assert_async = torch._assert_async
pytree = _pytree
deregister_pytree_node = _pytree._deregister_pytree_node


# It counts a tensor's changes in place, also those through a view.
version_of: Callable[[Tensor], int] = attrgetter("_version")


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    """The address of the storage itself, since data on the meta device has none."""
    return tensor.untyped_storage()._cdata


# Nested tensors

nested_sizes = Tensor._nested_tensor_size
nested_from_mask = torch._nested_tensor_from_mask
nested_from_padded = torch._nested_from_padded


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def cached_seqlens(jagged: Any) -> tuple[int | None, int | None]:
    """The least and the greatest, where they are known without reading the offsets."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def max_seqlen(jagged: Any) -> int:
    return jagged._get_max_seqlen()


# Operators

# Not `F.scaled_dot_product_attention`, which a program may have replaced with ours.
torch_attention = _C._nn.scaled_dot_product_attention
fused_sdp_choice = torch._fused_sdp_choice
flash_attention = torch._scaled_dot_product_flash_attention
flash_attention_backward = _aten._scaled_dot_product_flash_attention_backward.default
cudnn_attention = torch._scaled_dot_product_cudnn_attention
cudnn_attention_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = torch._scaled_dot_product_efficient_attention
efficient_attention_backward = _aten._scaled_dot_product_efficient_attention_backward.default
efficient_varlen_attention = _aten._efficient_attention_forward
cpu_attention = _aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
native_multi_head_attention = torch._native_multi_head_attention
native_encoder_layer = torch._transformer_encoder_layer_fwd

DispatchKey = _C.DispatchKey
DispatchKeySet = _C.DispatchKeySet
has_kernel = _C._dispatch_has_kernel_for_dispatch_key  # of an operator's name and a key


def call_kernel(operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(key, *args, **kwargs)


def schema_of(operator: Any) -> Any:
    return operator._schema


# Modules

GLOBAL_HOOKS = [
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
]


def is_inside_ddp() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def uses_python_reducer(wrapper: DistributedDataParallel) -> bool:
    return wrapper._use_python_reducer


# CUDA

cuda_device: Any = getattr(_C, "_cuda_getDevice", None)  # which a build for the CPU lacks


def cuda_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)


@contextmanager
def allocating_in(pool: tuple[int, int]) -> Iterator[None]:
    """This thread's allocations in the block come from a private pool, which lasts for good."""
    _C._cuda_beginAllocateCurrentThreadToPool(torch.cuda.current_device(), pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def release_capture_pool(pool: tuple[int, int]) -> None:
    """Tell the allocator that a graph's capture has ended."""
    _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    _C._cuda_releasePool(torch.cuda.current_device(), pool)
