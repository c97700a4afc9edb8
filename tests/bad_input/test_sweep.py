"""Every argument of everything public, spoiled in turn.

A spoiled call raises ValueError or TypeError, names the argument, launches nothing, and leaves the
random state and the objects that it was given as they were.
"""

import inspect
import re
from functools import partial

import pytest
import torch

import fastattn
from fastattn.blocks.layer import MEMO
from fastattn.testing.launches import recorded_launches
from tests.bad_input.calls import CALLS
from tests.bad_input.spoilers import spoiled
from tests.helpers import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on such odd tensors

# It computes on meta tensors' garbage, ignores a mask in a flag's place, and has no lengths.
TORCH_OVERLOOKS = ("meta", "tensor", "none")


@pytest.mark.parametrize("name", CALLS)
def test_a_spoiled_argument_is_named_and_nothing_changes(name):
    if name == "plot_attention":
        pytest.importorskip("matplotlib")
    make, *options = CALLS[name]
    call = make(*options)
    call.function(**call.arguments)
    assert _parameters(call.function).keys() <= call.arguments.keys()
    faults = list(_faults(partial(make, *options)))
    assert not faults, "\n".join(["", *faults])


def test_every_public_name_is_swept():
    public = set()
    for package in (fastattn, fastattn.functional, fastattn.nn, fastattn.models):
        for name in package.__all__:
            thing = getattr(package, name)
            is_result = inspect.isclass(thing) and issubclass(thing, (tuple, fastattn.Comparison))
            if callable(thing) and _parameters(thing) and not is_result:
                public.add(name)
            for method, function in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                ours = inspect.isroutine(function) and "fastattn" in str(
                    inspect.getmodule(function)
                )
                if ours and (method[0] != "_" or method == "__call__") and _parameters(function):
                    public.add(f"{name}.{method}")
    on_disk = {name for name in public if name.endswith("_pretrained")}  # see test_pretrained.py
    assert public - on_disk == {name.split()[0] for name in CALLS}


def _faults(make):
    call = make()
    parameters = _parameters(call.function)
    for name, right in call.arguments.items():
        valid = call.takes.get(name, "").split(", ")
        if name not in parameters or "None" in str(parameters[name].annotation):
            valid += [] if "never none" in valid else ["none"]
        for how, wrong in spoiled(False if right is None else right):
            if how in valid:
                with fastattn.use_backend("reference"):
                    fresh = make()  # a call that runs may change its objects
                    error = _error(fresh.function, fresh.arguments | {name: wrong})
                fault = error and f"is valid, but raised {error!r}"
            else:
                fault = _fault(call, name, how, wrong, "reference")
                fault = fault or _fault(call, name, how, wrong, "triton")
                if (
                    not fault
                    and call.stock
                    and how not in TORCH_OVERLOOKS
                    and "lengths" not in name
                ):
                    taken = not _error(call.stock, call.arguments | {name: wrong})
                    fault = taken and "is refused, but torch takes it"
            if fault:
                yield f"{name}, {how}: {fault[:200]}"


def _fault(call, name, how, wrong, backend):
    watched = [getattr(call.function, "__self__", None), *call.arguments.values()]
    before = _state(watched), _random_state()
    with fastattn.use_backend(backend), recorded_launches() as launches:
        error = _error(call.function, call.arguments | {name: wrong})
    if error is None:
        return "is accepted"
    # Two sizes that disagree can be blamed on either argument.
    culprits = call.arguments if re.search(r"\d|axes", how) else [name]
    named = any(re.search(rf"\b{culprit}\b", str(error)) for culprit in culprits)
    if type(error) not in (ValueError, TypeError) or not named:
        return f"raised {error!r} on {backend}"
    if launches:
        return f"launched {launches} first"
    return None if (_state(watched), _random_state()) == before else "changed something first"


def _error(function, arguments):
    try:
        function(**arguments)
    except Exception as error:
        return error
    return None


def _state(thing):
    """Enough to tell that a tensor was written to or replaced, or a module changed."""
    if isinstance(thing, torch.Tensor):
        return id(thing), thing._version
    if isinstance(thing, (list, tuple)):
        return [_state(part) for part in thing]
    if isinstance(thing, torch.nn.Module):
        attributes = vars(thing).keys() - {MEMO}
        return type(thing), thing.training, attributes, _state([*thing._modules.values()])
    if isinstance(thing, torch.optim.Optimizer):
        return repr(thing)
    if isinstance(thing, (fastattn.nn.KeyValueCache, fastattn.nn.CachedDecoder)):
        return _state([*vars(thing).values()])
    return None


def _random_state():
    state = torch.get_rng_state() if DEVICE.type == "cpu" else torch.cuda.get_rng_state()
    return state.numpy().tobytes()


def _parameters(function):
    parameters = inspect.signature(function).parameters.items()
    public = {name: p for name, p in parameters if name != "self" and name[0] != "_"}
    return {name: p for name, p in public.items() if p.kind != p.VAR_KEYWORD}
