"""A module of ours beside its stock twin, judged by the accuracy rule against torch's slow path."""

import warnings
from contextlib import contextmanager

import torch
from torch import nn
from torch.func import functional_call

import fastattn.nn
from fastattn.testing.accuracy import assert_accurate, judge
from tests.helpers import DEVICE, randn

WIDTH, HEADS, HIDDEN = 16, 2, 24
STACKS = ["TransformerEncoder", "TransformerDecoder", "Transformer"]
KINDS = ["MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer", *STACKS]


def build(library, kind, *, layers=2, norm=True, **options):
    """A small module of `torch.nn` or `fastattn.nn`, by default batch first with no dropout."""
    options = {"batch_first": True, "dropout": 0.0, "device": DEVICE, **options}
    heads = options.pop("heads", HEADS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")
        if kind == "MultiheadAttention":
            return library.MultiheadAttention(WIDTH, heads, **options)
        if kind == "Transformer":
            return library.Transformer(WIDTH, heads, layers, layers, HIDDEN, **options)
        if kind.endswith("Layer"):
            return getattr(library, kind)(WIDTH, heads, HIDDEN, **options)
        last = nn.LayerNorm(WIDTH, device=options["device"], dtype=options.get("dtype"))
        layer = build(library, f"{kind}Layer", heads=heads, **options)
        return getattr(library, kind)(layer, layers, last if norm else None)


def twins(kind, **options):
    """Ours and the stock module, with the same weights and no bias or gain left at its default."""
    ours, stock = build(fastattn.nn, kind, **options), build(nn, kind, **options)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def arguments(kind, mask):
    """The positional arguments of a call of `kind` that has `mask` for each padding mask."""
    x, y = randn(2, *mask.shape, WIDTH, grad=False)
    if kind == "MultiheadAttention":
        return x, x, x, mask
    if kind == "Transformer":
        return x, y, None, None, None, mask, mask, mask
    return (x, None, mask) if "Encoder" in kind else (x, y, None, None, mask, mask)


def unpadding(kind, **options):
    """`twins` of one layer. Ours unpads, and the stock one leaves the same zeros over padding."""
    ours, stock = twins(kind, layers=1, heads=1, **options)
    if kind in STACKS:
        last = getattr(stock, "decoder", stock).layers[-1]
        last.register_forward_hook(_blank, with_kwargs=True)
    return fastattn.convert(ours, unpad=True), stock


def _blank(layer, args, kwargs, output):
    mask = kwargs.get("src_key_padding_mask", kwargs.get("tgt_key_padding_mask"))
    return output if mask is None else output * (mask == 0)[..., None]


def padding(lengths, longest):
    return torch.arange(longest, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]


def causal_mask(queries, keys=None):
    return torch.ones(queries, keys or queries, dtype=torch.bool, device=DEVICE).triu(1)


def floats(mask, dtype=torch.float32):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


@contextmanager
def slow_path():
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Support for mismatched")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def tensors(result):
    return (result,) if torch.is_tensor(result) else tuple(t for t in result if t is not None)


def assert_matches(ours, stock, inputs, stock_inputs=None):
    """Outputs and all gradients obey the rule. `stock_inputs` replace some for the stock module.

    Inputs that are one tensor stay one tensor, which is how the modules tell self-attention.
    """
    parameters = dict(stock.named_parameters())
    overrides = {f"stock {name}": value for name, value in (stock_inputs or {}).items()}
    first = {
        name: next(n for n in inputs if inputs[n] is value) if torch.is_tensor(value) else name
        for name, value in inputs.items()
    }

    def run(module, given, replaced):
        keywords = {name: given[first[name]] for name in inputs}
        keywords |= {name: given[f"stock {name}"] for name in replaced}
        weights = {name: given[name] for name in parameters}
        return tensors(functional_call(module, weights, (), keywords))

    def formula(**given):
        with slow_path():
            return run(stock, given, stock_inputs or ())

    distinct = {name: inputs[name] for name in first.values()}
    assert_accurate(
        lambda **given: run(ours, given, ()), formula, parameters | distinct | overrides
    )


def assert_infers(ours, stock, inputs, stock_inputs=None, where=...):
    """Outputs under `no_grad` obey the rule, at the index `where`."""
    narrow = inputs | (stock_inputs or {})
    wide = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in narrow.items()
    }
    with torch.no_grad():
        results = tensors(ours(**inputs))
        with slow_path():
            # No deep copy: a decoder layer's would have ReLU in place of an activation module.
            weights = {name: weight.double() for name, weight in stock.named_parameters()}
            unfused = tensors(stock(**narrow))
            exact = tensors(functional_call(stock, weights, (), wide))
    for triple in zip(results, unfused, exact, strict=True):
        verdict = judge("output", *(tensor[where] for tensor in triple))
        assert verdict.ok, str(verdict)
