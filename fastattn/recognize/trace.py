"""Records a call of a module's copy as a graph, by running it.

The copy computes on the CPU, in the dtypes of the call, and is told that it is on the call's
device. So it takes the branches that the call would. It draws nothing from torch's generator.
"""

import gc
import math
import operator
import random
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Lock
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastattn import backend, checkpoints
from fastattn.blocks.wrapped import own_forward
from fastattn.integrations.transformers.interface import KEYWORDS, attention_forward
from fastattn.internals import set_grad_enabled, version_of
from fastattn.recognize.copies import Copy, call_own
from fastattn.recognize.forms import Form, Shaped
from fastattn.recognize.graph import Node, Refusal, Scope, leaves, mapped
from fastattn.recognize.guards import is_foreign
from fastattn.recognize.symbols import Rate, Size, Sizes, Unread

Result = TypeVar("Result")

# How a module's code ends on inputs or weights that don't suit it.
FAILURES = (
    ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, OSError,
    RuntimeError, TypeError, ValueError,
)  # fmt: skip
DRAWS = frozenset("rand randn randint randperm bernoulli uniform normal multinomial".split())
_OTHER_DRAWS = frozenset((
    "rand_like randn_like randint_like dropout1d dropout2d dropout3d alpha_dropout native_dropout "
    "feature_alpha_dropout gumbel_softmax rrelu exponential random poisson cuda"
).split())  # fmt: skip
_ALIASES = {
    "multiply": "mul", "true_divide": "div", "divide": "div", "truediv": "div", "rmul": "mul",
    "radd": "add", "subtract": "sub", "negative": "neg", "bmm": "matmul", "mm": "matmul",
    "concat": "cat", "concatenate": "cat", "clip": "clamp", "special_erf": "erf", "t": "mT",
    "T": "mT", "scaled_dot_product_attention": "sdpa", "invert": "logical_not",
}  # fmt: skip
SHAPES = frozenset("shape size numel len".split())
DESCRIBES = frozenset((
    "dim ndim dtype is_floating_point is_complex is_nested is_sparse is_meta layout element_size "
    "is_contiguous device is_cuda is_cpu"
).split())  # fmt: skip
_FACTORIES = frozenset("zeros ones full empty".split())
_WIDENED = frozenset("layer_norm group_norm softmax".split())  # by CUDA's autocast
_OUTSIDE = print, open, torch.is_inference_mode_enabled
_LARGE = 2**18  # elements of a weight, from which a trace multiplies by only some of its rows

_readers: list[bool] = []  # for each that is running, whether the collector was on before
_readers_lock = Lock()


def in_isolation(function: Callable[[], Result]) -> Result:
    """On a new thread, which has none of the caller's modes, hooks, autocast or compiler."""

    def run() -> Result:
        with backend.on_reference():
            return function()

    # The collector would run other code on that thread, which a trace would take for the layer's.
    with _readers_lock:
        _readers.append(_readers[0] if _readers else gc.isenabled())
        gc.disable()
    try:
        with ThreadPoolExecutor(1, "fastattn") as pool:
            return pool.submit(run).result()
    finally:
        with _readers_lock:
            if _readers.pop() and not _readers:
                gc.enable()


def op_of(function: Any) -> str:
    """Its name without underscores, if it is torch's own."""
    name = getattr(function, "__name__", "")
    if function is set_grad_enabled:
        return "set_grad_enabled"
    if name == "__get__":
        name = function.__self__.__name__
    elif not any(getattr(space, name, None) is function for space in (Tensor, F, torch)):
        if name != "pow" and not name.startswith("__") and name not in _ALIASES:
            return f"{getattr(function, '__module__', None) or 'torch'}.{name}"
    return _ALIASES.get(name.strip("_"), name.strip("_"))


class Runner(TorchFunctionMode):
    """Runs a copy of `module`, with no dropout."""

    def __init__(self, module: nn.Module, dtype: Any = None, gathered: Any = None) -> None:
        super().__init__()
        self.copy = Copy(module, self.call, dtype, gathered)
        for each in self.copy.module.modules():
            if vars(each).get("gradient_checkpointing"):  # it changes nothing that is computed
                each.gradient_checkpointing = False

    def call(self, path: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(module, nn.MultiheadAttention):
            return own_forward(module)(module, *args, **kwargs)
        rate, module.dropout = module.dropout, 0.0
        result = module.forward(*args, **kwargs)
        module.dropout = rate
        return result

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op_of(function), function, args, kwargs or {})

    def run(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op == "dropout":
            x, rate, is_on, in_place = dropout_arguments(function, args, kwargs)
            return x if not (rate and is_on) else x.mul_(1) if in_place else x.clone()
        if op == "sdpa":
            args, kwargs = args[:4] + (0.0,) * (len(args) > 4) + args[5:], dict(kwargs)
            kwargs.pop("dropout_p", None)
        elif function is attention_forward:
            kwargs = kwargs | {"dropout": 0.0}
        elif op in DRAWS:
            kwargs = kwargs | {"generator": self.copy.generator}
        elif op in _OTHER_DRAWS:
            raise Refusal(f"its {op} is no part of a layer that we fuse")
        return function(*args, **kwargs)


def dropout_arguments(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
    given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
    in_place = given.get("inplace", function.__name__.endswith("_"))
    return given["input"], given["p"], given.get("training", given.get("train")), in_place


class Recorder(Runner):
    """Notes each operator, and the code that runs."""

    def __init__(self, module: nn.Module, form: Form) -> None:
        # Under FSDP's mixed precision, the inputs have the dtype that the weights will have.
        plain = [w.dtype for w in module.parameters() if not backend.is_dtensor(w)]
        given = [spec.dtype for _, spec in form.arguments if type(spec) is Shaped]
        floats = (each for each in (*plain, *given, torch.float32) if each.is_floating_point)
        super().__init__(module, gathered=next(floats))
        self.form, self.device = form, torch.device(form.device)
        self.nodes: list[Node] = []
        self.executed: set[CodeType] = set()
        self.foreign_modules: list[str] = []  # of each call that isn't torch's or Python's
        self.scope: tuple[Scope, ...] = ()
        self.is_paused = False
        self._tensors: dict[int, tuple[Tensor, Node, int]] = {}
        for name, weight in self.copy.weights.items():
            self.add(Node("weight", name=name), weight)

    def record(self, arguments: dict[str, Any], call: Any = None) -> Any:
        """The result of the module's own `forward`."""
        with ExitStack() as contexts:
            contexts.enter_context(torch.set_grad_enabled(self.form.records))
            if self.form.autocast is not None:
                contexts.enter_context(torch.autocast("cpu", self.form.autocast))
                torch.set_autocast_enabled(self.form.device, True)
                torch.set_autocast_dtype(self.form.device, self.form.autocast)
                contexts.callback(torch.set_autocast_enabled, self.form.device, False)
            contexts.enter_context(self)
            contexts.callback(sys.setprofile, None)
            try:
                sys.setprofile(self.profile)
                result = (call or call_own)(self.copy.module, arguments, self.form.positional)
                if sys.getprofile() is None:  # Python drops one that has raised
                    raise Refusal("it catches every exception")
                return result
            except Refusal as refusal:
                refusal.scope = refusal.scope or self.scope
                raise
            except FAILURES as error:
                reason = f"it fails on stand-in inputs, with {type(error).__name__}: {error}"
                raise Refusal(reason.partition("\n")[0], self.scope) from error

    def profile(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call":
            return
        origin = frame.f_globals.get("__name__", "")
        if is_foreign(origin):
            self.executed.add(frame.f_code)
            self.foreign_modules.append(origin)
        elif origin.endswith(".flex_attention") or frame.f_code.co_name == "compile_wrapper":
            raise Refusal("it runs compiled code")

    @contextmanager
    def paused(self) -> Iterator[None]:
        profile, was = sys.getprofile(), self.is_paused
        sys.setprofile(None)
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = was
            sys.setprofile(profile)

    def add(self, node: Node, result: Any) -> Any:
        """`node` stands for `result` from here on."""
        node.index, node.scope = len(self.nodes), self.scope
        self.nodes.append(node)
        with self.paused():
            if isinstance(result, Tensor):
                node.shape, node.dtype = tuple(result.shape), result.dtype
                self._tensors[id(result)] = result, node, version_of(result)
            elif isinstance(result, (tuple, list)):
                for index, each in enumerate(result):
                    if isinstance(each, Tensor):
                        self.add(Node("item", operator.getitem, (node, index)), each)
        return result

    def node_of(self, value: Any) -> Any:
        if not issubclass(type(value), Tensor):
            return value
        if id(value) not in self._tensors:
            self.add(Node("constant"), value)
        return self._tensors[id(value)][1]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs, was_paused = op_of(function), kwargs or {}, self.is_paused
        with self.paused():
            if was_paused or op == "set_grad_enabled":
                return self.run(op, function, *mapped(self._plain, (args, kwargs)))
            return self.trace(op, function, args, kwargs)

    def trace(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        node = Node(op, function, *mapped(self.node_of, (args, kwargs)))
        if op in ("device", "is_cuda", "is_cpu"):
            result = self.device if op == "device" else self.device.type == op[3:]
        else:
            result = self.run(op, function, *mapped(self._plain, (args, kwargs)))
        if op == "setitem":
            self.add(node, args[0])
            return None
        if args and result is args[0] and version_of(result) == self._tensors[id(result)][2]:
            result = result.view(result.shape)  # or the input would stand for this node too
        return self.add(node, result)

    def run(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs:
            kwargs = kwargs | {"device": "cpu"}
        if op == "to":
            args = tuple("cpu" if isinstance(each, str) else each for each in args)
        if op in _WIDENED and self.form.autocast is not None and self.form.device == "cuda":
            args, kwargs = mapped(_widened, (args, kwargs))
        is_matmul = op == "linear" or (op[:4] == "conv" and args[6:7] == (1,) and len(op) == 6)
        if is_matmul and len(args) > 1 and args[1].numel() > _LARGE:
            axis, rows = -1 if op == "linear" else 1, args[1].shape[0]
            some = function(args[0], args[1][:8], None, *args[3:])
            return some.index_select(axis, torch.arange(rows) % some.shape[axis])
        return super().run(op, function, args, kwargs)

    def _plain(self, value: Any) -> Any:
        if type(value) is Size:
            return value.value
        return torch.device("cpu") if type(value) is torch.device else value


def _widened(value: Any) -> Any:
    return value.float() if type(value) is Tensor and value.is_floating_point() else value


class LayerRecorder(Recorder):
    """It refuses whatever a graph of the operators wouldn't show."""

    def __init__(
        self, layer: nn.Module, form: Form, sizes: Sizes, called: Collection[str],
        overflows: bool = True,
    ) -> None:  # fmt: skip
        """`called` are the submodules not to look into. `overflows` answers whether any value
        isn't finite, which is all that the code may ask of the values."""
        self.sizes, self.called, self.overflows = sizes, called, overflows
        self.checked: list[Node] = []  # of which it asked that
        self.cached: set[Node] = set()  # whose last axis but one counts a cache's keys
        super().__init__(layer, form)

    def call(self, path: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return super().call(path, module, *args, **kwargs)
        given = [*args, *kwargs.values()]
        scope = Scope(path, len(args) == len(given) == 1 and type(args[0]) is Tensor)
        self.scope += (scope,)
        is_attention = own_forward(module).__qualname__ == "MultiheadAttention.forward" and (
            isinstance(module, nn.MultiheadAttention)
        )
        if path in self.called:
            result = self._call_whole(scope, module, args)
        elif is_attention:
            node = Node("multihead", module, *mapped(self.node_of, (args, kwargs)))
            node.name = path
            with self.paused():
                result = self.add(node, super().call(path, module, *args, **kwargs))
        else:
            result = super().call(path, module, *args, **kwargs)
        scope.is_unary &= type(result) is Tensor
        self.scope = self.scope[:-1]
        return result

    def _call_whole(self, scope: Scope, module: Any, args: tuple) -> Tensor:
        if not scope.is_unary:
            raise Refusal("")
        node, x = Node("call", module, (self.node_of(args[0]),), name=scope.path), args[0]
        with self.paused():
            try:
                result = super().call(scope.path, module, x)
            except (Refusal, *FAILURES):  # as a quantised linear does on the CPU
                width = getattr(module, "out_features", x.shape[-1])
                result = x.new_zeros(*x.shape[:-1], width, dtype=self.form.autocast)
            if type(result) is not Tensor:
                scope.is_unary = False
                raise Refusal("")
            return self.add(node, result.clone())

    def profile(self, frame: FrameType, event: str, argument: Any) -> None:
        super().profile(frame, event, argument)
        if event == "c_call":
            origin = frame.f_globals.get("__name__", "")
            owner = getattr(argument, "__self__", None)
            is_outside = argument in _OUTSIDE or getattr(owner, "__name__", "") == "time"
            if isinstance(owner, random.Random) or (is_outside and is_foreign(origin)):
                raise Refusal(f"it calls {argument.__name__}")

    def node_of(self, value: Any) -> Any:
        if type(value) is Unread:
            value.touch()
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._tensors:
            raise Refusal("it uses a tensor from outside the layer, or an autograd.Function")
        _, node, version = self._tensors[id(value)]
        with self.paused():
            if version_of(value) != version:
                raise Refusal("it changes a tensor in place that it reads under another name")
        if node.op == "weight" and node.name in self.copy.unreadable:
            raise Refusal(f"{node.name} is no ordinary tensor")
        return node

    def trace(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op in SHAPES:
            return self._shape(op, *args, **kwargs)
        if op in DESCRIBES:
            return super().trace(op, function, args, kwargs)
        if op == "bool" and function.__name__ == "__bool__":
            return self._is_overflowing(self.node_of(args[0]))
        self._check_context()
        op, function, args, kwargs = self._without_models(op, function, args, kwargs)
        others = [x for name, x in kwargs.items() if name not in ("p", "dropout_p", "dropout")]
        for each in leaves((others, () if op in ("dropout", "sdpa") else args)):
            if type(each) is Rate:
                each.is_used = True
        if function is attention_forward:
            kwargs = {name: each for name, each in kwargs.items() if name in KEYWORDS}
        result = super().trace(op, function, args, kwargs)
        if op != "setitem" and not any(isinstance(each, Tensor) for each in leaves(result)):
            raise Refusal(f"it calls {'a setter' if op.endswith('set') else op} on a tensor")
        if self.cached.intersection(self.nodes[-1].parents) and "attention" not in op:
            self.cached |= {self.nodes[-1]} if op not in ("sdpa", "matmul") else set()
        return result

    def _check_context(self) -> None:
        if checkpoints.may_be_running():
            raise Refusal("it runs an autograd.Function or a checkpoint")
        if self.form.records != torch.is_grad_enabled():
            raise Refusal("it switches gradients on or off")
        if (self.form.autocast is not None) != torch.is_autocast_enabled(self.form.device):
            raise Refusal("it switches autocast on or off")

    def _shape(self, op: str, x: Tensor, dim: int | None = None) -> Any:
        shape = [self.sizes.of(size) for size in x.shape]
        if self._tensors.get(id(x), (x, None))[1] in self.cached:
            shape[-2] = self.sizes["keys"]
        if op == "numel":
            return math.prod(shape)
        if op == "len":
            return int(shape[0])
        return torch.Size(shape) if dim is None else shape[dim]

    def _without_models(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
        """A tensor that only lends its shape or its dtype is no input."""
        if op in ("type_as", "to") and len(args) == 2 and type(args[1]) is Tensor:
            return "to", Tensor.to, (args[0], args[1].dtype), kwargs
        if op in ("view_as", "reshape_as", "expand_as"):
            return op[:-3], getattr(Tensor, op[:-3]), (args[0], self._shape("", args[1])), kwargs
        made = op.removeprefix("new_").removesuffix("_like")
        if made != op and made in _FACTORIES:
            kwargs = {"dtype": args[0].dtype, "device": self.device} | kwargs
            shape = (self._shape("", args[0]),) if op.endswith("_like") else ()
            return made, getattr(torch, made), (*shape, *args[1:]), kwargs
        return op, function, args, kwargs

    def _is_overflowing(self, asked: Node) -> bool:
        test = asked.parents[0] if asked.op in ("all", "any") and len(asked.args) == 1 else asked
        if (asked.op, test.op) not in (("all", "isfinite"), ("any", "isinf"), ("any", "isnan")):
            raise Refusal("it branches on a tensor's values")
        self.checked.append(test.parents[0])
        return self.overflows != (asked.op == "all")
