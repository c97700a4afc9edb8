"""What every operation promises, for additive attention in both regimes and for local attention."""

from functools import partial

import pytest
import torch

from fastattn import additive_attention
from fastattn.functional.local_attention import local_attention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.rnn_attention import formulas
from tests.helpers import DEVICE, LAYOUTS, far_apart, laid_out

KINDS = ["step", "many", "local"]


def case(kind, batch=2, queries=3, keys=5, dtype=torch.float32):
    """The operation, its formula and their arguments. Both return the output and the weights."""
    arguments = formulas.inputs(
        batch, min(queries, 1) if kind == "step" else queries, keys, 8, 3, dtype
    )
    lengths = keys - torch.arange(batch, device=DEVICE)
    if kind != "local":
        arguments["key_padding_mask"] = formulas.padding_of(lengths, keys)
        pair = (additive_attention, formulas.additive)
        return *(partial(f, need_weights=True) for f in pair), arguments
    centres = (torch.rand(batch, queries, device=DEVICE) * keys).requires_grad_()
    fused = partial(local_attention, half_window=1, need_weights=True)
    formula = partial(formulas.local, half_window=1)
    return fused, formula, arguments | {"lengths": lengths, "centres": centres}


def leaves(arguments):
    return [tensor for tensor in arguments.values() if tensor.requires_grad]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(backend, kind, layout):
    fused, formula, arguments = case(kind)
    assert_accurate(fused, formula, {name: laid_out(t, layout) for name, t in arguments.items()})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(kernels, kind, axis):
    fused, formula, arguments = case(kind, 3, 3, 3, torch.float16)
    for name in ("query", "key", "value"):
        if arguments[name].shape[axis] == 3:
            arguments[name] = far_apart(arguments[name], axis)
    assert_accurate(fused, formula, arguments)


@pytest.mark.parametrize("used", [0, 1], ids=["output", "weights"])
def test_one_result_summed(kernels, kind, used):
    fused, formula, arguments = case(kind)

    def summed(function):  # over queries, which leaves the incoming gradient expanded
        return lambda **given: function(**given)[used].sum(1)

    assert_accurate(summed(fused), summed(formula), arguments)


@pytest.mark.parametrize("sizes", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_empty(backend, kind, sizes):
    fused, _, arguments = case(kind, *sizes)
    output, weights = fused(**arguments)
    rows = arguments["query"].shape[:2]
    assert (output.shape, weights.shape) == ((*rows, 3), (*rows, sizes[2]))
    gradients = torch.autograd.grad(output.sum() + weights.sum(), leaves(arguments))
    assert not any(tensor.any() for tensor in (output, *gradients))


@pytest.mark.parametrize("name", ["query", "key", "value", "score_weight", "centres"])
def test_only_one_input_needs_its_gradient(kernels, kind, name):
    fused, formula, arguments = case(kind, batch=4)
    assert_accurate(
        fused, formula, {n: t.detach().requires_grad_(n == name) for n, t in arguments.items()}
    )
    assert ("additive_gradients" in kernels) == (
        kind == "many" and name in ("query", "key", "score_weight")
    )
    assert ("window_gather" in kernels) == (kind == "local" and name in ("key", "value"))
    assert ("column_sums" in kernels) == (name == "score_weight")


def test_backward_twice_changes_nothing(kernels, kind):
    fused, _, arguments = case(kind)
    results = fused(**arguments)
    incoming = [torch.randn_like(result) for result in results]
    tensors = [*arguments.values(), *incoming]
    before = [tensor.clone() for tensor in tensors]
    first, second = (
        torch.autograd.grad(results, leaves(arguments), incoming, retain_graph=True) for _ in "12"
    )
    assert all(map(torch.equal, (*first, *tensors), (*second, *before)))


def test_padding_and_steps_may_be_edited_before_backward(kernels, kind):
    fused, _, arguments = case(kind)
    if kind == "local":
        del arguments["centres"]
        arguments["step"] = torch.tensor([2], device=DEVICE)
    output, _ = fused(**arguments)
    gradients = partial(torch.autograd.grad, output, leaves(arguments), output, retain_graph=True)
    expected = gradients()
    arguments["step" if kind == "local" else "key_padding_mask"].zero_()
    assert all(map(torch.equal, gradients(), expected))


def test_double_backward_is_refused(kernels, kind):
    fused, _, arguments = case(kind, batch=1)
    (gradient,) = torch.autograd.grad(
        fused(**arguments)[0].sum(), arguments["key"], create_graph=True
    )
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()


def test_the_reference_has_a_double_backward(kind):
    fused, _, arguments = case(kind, 2, 2, 6, torch.float64)
    if kind == "local":
        arguments["centres"] = arguments["centres"].detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda *values: fused(**dict(zip(arguments, values, strict=True))),
        tuple(arguments.values()),
        fast_mode=True,
    )


def test_opcheck(kernels, kind):
    *_, arguments = case(kind, batch=1, queries=2, keys=3)
    tensors = [arguments[name] for name in ("query", "key", "value", "score_weight")]
    if kind == "local":  # every window is whole, since scores outside one are left unwritten
        operator = torch.ops.fastattn.local_attention
        rest = (arguments["centres"], arguments["lengths"], None, 0, 3, True)
    else:
        operator, rest = (
            torch.ops.fastattn.additive_attention,
            (arguments["key_padding_mask"], True),
        )
    torch.library.opcheck(operator, (*tensors, *rest))
