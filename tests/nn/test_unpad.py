"""A stack that unpads gives the padded one's values and gradients, for less work."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.ops import attention, feed_forward, layer_norm
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from tests.helpers import DEVICE, randn
from tests.nn.helpers import STACKS, WIDTH, arguments, build, causal_mask, floats, padding, twins
from tests.plans.helpers import op_by_op


def drawn(*rows):
    """A padding mask, with a dot for each padded position."""
    return torch.tensor([[place == "." for place in row] for row in rows], device=DEVICE)


MASKS = {
    "trailing": drawn("xxxx.", "xx..."),
    "left": drawn("..xxx", "xxxxx"),
    "holes": drawn("x.x.x", ".xx.x"),
    "empty row": drawn(".....", "xxx.."),
    "none": None,
}


def packed(log):
    return ["packed" in choice.reason for choice in log if choice.op == "unpad"]


def assert_unpads(ours, inputs, hidden, expected, token_budget=None):
    """`ours` is judged by its own padded run on the reference, with zeros put before the norm."""
    padded = fastattn.convert(copy.deepcopy(ours), unpad=False)
    fastattn.convert(ours, unpad=True, token_budget=token_budget)
    last = getattr(padded, "decoder", padded)
    if hidden is not None:
        hidden = (hidden if last.layers[0].self_attn.batch_first else hidden.T)[..., None]
        last.layers[-1].register_forward_hook(lambda _, __, x: x.masked_fill(hidden, 0.0))
    weights = dict(ours.named_parameters())
    leaves = {name: t for name, t in inputs.items() if getattr(t, "requires_grad", False)}

    def run(module, given):
        keywords = inputs | {name: given[name] for name in leaves}
        return functional_call(module, {name: given[name] for name in weights}, (), keywords)

    def formula(**given):
        with fastattn.use_backend("reference"):
            return run(padded, given)

    with fastattn.explain() as log:
        assert_accurate(lambda **given: run(ours, given), formula, weights | leaves)
    assert packed(log) == expected


def small(kind, layers=1, **options):
    return twins(kind, layers=layers, activation="gelu", **options)[0]


def sequences(length, batch_first=True):
    return randn(*((2, length) if batch_first else (length, 2)), WIDTH)


def translation(source="trailing", batch_first=True):
    return {
        "src": sequences(5, batch_first),
        "tgt": sequences(4, batch_first),
        "src_key_padding_mask": MASKS[source],
        "memory_key_padding_mask": MASKS[source],
        "tgt_key_padding_mask": padding([2, 3], 4),
        "tgt_is_causal": True,
    }


@pytest.mark.parametrize(
    ("mask", "causal", "window", "options", "packs"),
    [
        ("trailing", False, None, {"layers": 2, "norm_first": True}, True),
        ("holes", True, None, {"batch_first": False}, True),
        ("left", False, (1, 1), {"norm": False}, True),
        ("empty row", False, None, {"bias": False}, True),
        ("holes", False, (1, 1), {"batch_first": False}, False),
    ],
)
def test_an_encoder(backend, mask, causal, window, options, packs):
    ours = small("TransformerEncoder", **options)
    ours.layers[0].self_attn.window = window
    src = sequences(5, options.get("batch_first", True))
    inputs = {"src": src, "src_key_padding_mask": MASKS[mask], "is_causal": causal}
    assert_unpads(ours, inputs, MASKS[mask], [packs])


@pytest.mark.parametrize(
    ("own", "cross", "aligned", "batch_first", "packs"),
    [
        ("holes", "empty row", None, True, True),
        ("none", "left", None, False, True),
        ("empty row", "none", "window", False, True),
        ("trailing", "empty row", "causal", True, True),
        ("trailing", "left", "causal", True, False),
        ("left", "trailing", "window", True, False),
    ],
)
def test_a_decoder(backend, own, cross, aligned, batch_first, packs):
    ours = small("TransformerDecoder", batch_first=batch_first, heads=1)
    ours.layers[0].multihead_attn.window = (1, 0) if aligned == "window" else None
    inputs = {
        "tgt": sequences(5, batch_first),
        "memory": sequences(5, batch_first),
        "tgt_key_padding_mask": MASKS[own],
        "memory_key_padding_mask": MASKS[cross],
        "tgt_mask": causal_mask(5),
        "memory_is_causal": aligned == "causal",
    }
    assert_unpads(ours, inputs, MASKS[own], [packs])


@pytest.mark.slow
def test_a_transformer_under_autocast(backend):
    """With a few tokens, a bias's gradient has too few rounding errors for the rule to compare."""
    source = padding([30, 17], 32)
    inputs = translation() | {"src": sequences(32), "tgt": sequences(28)}
    inputs |= dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), source)
    inputs["tgt_key_padding_mask"] = padding([19, 27], 28)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_unpads(small("Transformer"), inputs, inputs["tgt_key_padding_mask"], [True, True])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"memory_key_padding_mask": floats(MASKS["trailing"])}, [True, True]),
        ({"memory_key_padding_mask": None}, [False, True]),
        ({"memory_key_padding_mask": MASKS["left"]}, [False, True]),
        ({"memory_key_padding_mask": floats(MASKS["trailing"]).clamp(min=-1)}, [False, False]),
        ({"src_key_padding_mask": floats(MASKS["trailing"]).clamp(min=-1)}, [False, True]),
        ({"src_key_padding_mask": floats(MASKS["trailing"]).requires_grad_()}, [False, True]),
        ({"src_mask": causal_mask(5).T, "memory_mask": causal_mask(4, 5)}, [False, False]),
        ({"src_lengths": [4, 2], "tgt_lengths": torch.tensor([2, 3])}, [True, True]),
    ],
)
def test_a_transformer_packs_only_where_that_changes_nothing(changes, expected):
    inputs = translation(batch_first=False) | changes
    ours = small("Transformer", batch_first=False)
    with fastattn.use_backend("reference"):
        assert_unpads(ours, inputs, inputs["tgt_key_padding_mask"], expected)


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize("part", ["activation", "norm1", "linear1", "self_attn", "final norm"])
def test_a_part_that_has_to_be_called_sees_the_padded_batch(part):
    ours = small("TransformerEncoder")
    layer = ours.layers[0]
    if part == "final norm":
        ours.norm = Centered()
    elif part == "self_attn":
        layer.self_attn.add_zero_attn = True
    elif part == "linear1":
        layer.linear1.register_forward_hook(lambda _, __, x: Centered()(x))
    else:
        setattr(layer, part, Centered())
    inputs = {"src": sequences(5), "src_key_padding_mask": MASKS["trailing"]}
    with fastattn.use_backend("reference"):
        assert_unpads(ours, inputs, MASKS["trailing"], [part == "final norm"])


def test_a_mask_that_a_hook_replaces_is_read_again():
    ours, inputs = small("Transformer"), translation()
    other = {"memory_key_padding_mask": padding([1, 2], 5)}
    ours.decoder.register_forward_pre_hook(lambda _, a, k: (a, k | other), with_kwargs=True)
    with fastattn.use_backend("reference"):
        assert_unpads(ours, inputs, inputs["tgt_key_padding_mask"], [True, True])


@pytest.mark.slow
def test_compiled_code_runs_padded_with_the_same_results():
    torch.compiler.reset()
    ours, inputs = small("Transformer"), translation() | {"src_lengths": [4, 2]}
    compiled = torch.compile(fastattn.convert(ours, unpad=True), fullgraph=True, backend="eager")
    assert_close(compiled(**inputs), ours(**inputs))
    inputs |= dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding([1, 5], 5))
    inputs["src_lengths"] = [1, 5]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(**inputs), ours(**inputs))


def test_none_unpads_where_torch_nests_and_false_never(kernels):
    ours = small("TransformerEncoder", norm=False).eval()

    def skips(mask):
        return not ours(sequences(5), src_key_padding_mask=MASKS[mask])[MASKS[mask]].any()

    assert not skips("trailing")  # there are gradients
    with torch.no_grad():
        assert skips("trailing") and not skips("left")
        fastattn.convert(ours, unpad=False)
        assert not skips("trailing")


def test_the_option_is_set_by_constructors_and_convert_and_undone_by_revert():
    def options(model):
        return [vars(stack).get("unpad", "unset") for stack in (model.encoder, model.decoder)]

    built, stock = build(fastattn.nn, "Transformer", unpad=True), build(nn, "Transformer")
    assert options(built) == options(fastattn.convert(stock, unpad=True)) == [True, True]
    assert options(fastattn.convert(built, unpad=False)) == [False, False]
    assert options(fastattn.convert(built)) == [True, True]
    assert options(fastattn.revert(built)) == options(fastattn.revert(stock)) == ["unset"] * 2
    with pytest.raises(TypeError, match="unpad must be None, True or False, got 1"):
        fastattn.nn.TransformerDecoder(built.decoder.layers[0], 1, unpad=1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"src_lengths": [4]}, ValueError, "src_lengths must have the batch's 2 entries"),
        ({"src_lengths": [4, 6]}, ValueError, "src_lengths must be at most the length, 5"),
        ({"tgt_lengths": [2, -1]}, ValueError, "tgt_lengths must be 0 or more"),
        ({"tgt_lengths": [2.0, 3.0]}, TypeError, "tgt_lengths must be an int"),
        ({"tgt_lengths": 2}, TypeError, "tgt_lengths must be a list"),
        ({"tgt_lengths": torch.ones(2, device="meta")}, ValueError, "must be on the host"),
        ({"tgt_lengths": [2, 3], "tgt_key_padding_mask": None}, ValueError, "pass that too"),
    ],
)
def test_bad_lengths_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        build(fastattn.nn, "Transformer", layers=1, unpad=True)(**translation() | changes)


def test_lengths_that_are_not_the_masks_are_refused():
    ours = build(fastattn.nn, "TransformerEncoder", device="cpu")
    with pytest.raises(ValueError, match="all that follows the lengths"):
        fastattn.convert(ours, unpad=True)(
            sequences(5).cpu(), None, MASKS["trailing"].cpu(), src_lengths=[3, 3]
        )


@pytest.mark.interpreter
def test_each_mask_costs_one_read_and_none_with_lengths(kernels):
    ours = build(fastattn.nn, "Transformer", layers=1, heads=1, unpad=True)
    for lengths, reads in (({}, 2), ({"src_lengths": [4, 2], "tgt_lengths": [2, 3]}, 0)):
        with count_work.count() as cost, fastattn.explain() as log:
            ours(**translation(), **lengths)
        assert (cost.host_reads, packed(log)) == (reads, [True, True])


@pytest.mark.interpreter
def test_half_padding_takes_at_most_62_percent_of_the_flops():
    # With dropout the CPU's attention is made of matmuls that are counted.
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 1)
    ours = fastattn.convert(copy.deepcopy(stock), unpad=True)
    x, mask, flops = randn(2, 128, 512), padding([120, 8], 128), []
    for model in (stock, ours):
        with count_work.count() as cost:
            model(x, src_key_padding_mask=mask).sum().backward()
        flops.append(cost.matmul_flops)
    assert 0.5 * flops[0] <= flops[1] <= 0.62 * flops[0]


@pytest.mark.slow
@pytest.mark.parametrize("unpad", [False, True])
def test_each_dropout_has_its_own_aligned_seed_from_one_draw_a_layer(kernels, unpad):
    ours = build(
        fastattn.nn, "Transformer", layers=1, heads=1, dropout=0.2, norm_first=unpad, unpad=unpad
    )
    inputs = translation()
    torch.manual_seed(1)
    planned = ours(**inputs)
    torch.manual_seed(1)
    with (
        op_by_op(),
        mock.patch.object(torch, "randint", wraps=torch.randint) as draws,
        mock.patch.object(attention, "attention", wraps=attention.attention) as attentions,
        mock.patch.object(layer_norm, "add_layer_norm", wraps=layer_norm.add_layer_norm) as norms,
        mock.patch.object(feed_forward, "feed_forward", wraps=feed_forward.feed_forward) as blocks,
    ):
        assert_close(ours(**inputs), planned)
    places = (attentions, 10), (norms, 4), (blocks, 5)
    seeds = [call.args[place] for spy, place in places for call in spy.call_args_list]
    seeds = [seed for seed in seeds if seed is not None]
    assert draws.call_count == 2
    assert len({int(seed) for seed in seeds}) == len(seeds) == 4 + 6
    assert all(seed.data_ptr() % 16 == 0 for seed in seeds)


def test_packed_dropout_repeats_under_checkpointing(backend):
    ours = build(fastattn.nn, "TransformerEncoder", layers=1, heads=1, dropout=0.3, norm_first=True)
    fastattn.convert(ours, unpad=True)
    inputs, gradients = (sequences(5), None, MASKS["holes"]), []
    for run in (ours, lambda *given: checkpoint(ours, *given, use_reentrant=False)):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(run(*inputs).sin().sum(), inputs[0])
    assert torch.equal(*gradients)


def test_a_wrapped_encoder_never_leaves_zeros_for_an_unmasked_decoder():
    model = fastattn.nn.Transformer(8, 2, 1, 1, 8, 0.0, batch_first=True, unpad=True)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, True, True]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(x, x, **masks)
    model.encoder.forward = partial(model.encoder.forward)  # as a wrapper would
    torch.testing.assert_close(model(x, x, **masks), expected)
    with pytest.raises(ValueError, match="memory_key_padding_mask too"):
        model(x, x, src_key_padding_mask=padding)


def test_convert_keeps_the_encoder_of_a_subclassed_transformer_padded(caplog):
    model = type("Own", (torch.nn.Transformer,), {})(8, 2, 1, 1, 8, 0.0, batch_first=True)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, True, True]])
    expected = model(x, x, src_key_padding_mask=padding)
    fastattn.convert(model, unpad=True)
    torch.testing.assert_close(model(x, x, src_key_padding_mask=padding), expected)
    assert "left the encoder of the model padded" in caplog.text


def empty_mask(queries, keys, dtype=torch.bool):
    return torch.zeros(queries, keys, dtype=dtype, device=DEVICE)


EMPTY_MASKS = {"src_mask": empty_mask(5, 5), "memory_mask": empty_mask(4, 5, torch.float32)}
HOST_LENGTHS = {"src_lengths": [4, 2], "tgt_lengths": [2, 3]}


def test_attention_masks_that_hide_nothing_leave_a_transformer_packed(backend):
    inputs = translation() | EMPTY_MASKS | {"tgt_mask": empty_mask(4, 4), "tgt_is_causal": None}
    ours = small("Transformer", heads=1)
    assert_unpads(ours, inputs, inputs["tgt_key_padding_mask"], [True, True])


@pytest.mark.parametrize("lengths", [{}, HOST_LENGTHS], ids=["read", "given"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [True, True]),
        ({"src_mask": causal_mask(5).T.tril(-4)}, [False, True]),
        ({"src_mask": empty_mask(5, 5, torch.float32).requires_grad_()}, [False, True]),
        ({"memory_mask": 0.5 * causal_mask(4, 5)}, [True, False]),
        ({"tgt_mask": causal_mask(4).triu(3), "tgt_is_causal": False}, [True, False]),
    ],
)
def test_each_attention_mask_decides_for_its_own_stack(changes, expected, lengths):
    inputs = translation() | EMPTY_MASKS | changes | lengths
    with fastattn.use_backend("reference"):
        assert_unpads(small("Transformer"), inputs, inputs["tgt_key_padding_mask"], expected)


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", STACKS)
@pytest.mark.parametrize("padded", ["all", "last"])
def test_attention_masks_share_the_host_sync_of_a_padding_mask(kind, padded):
    ours = fastattn.convert(small(kind), unpad=True)
    bare = [*arguments(kind, MASKS["trailing"])]
    masked = [empty_mask(5, 5) if given is None else given for given in bare]
    if padded == "last" and kind != "TransformerEncoder":
        bare[-1] = masked[-1] = None  # only the target's padding is read
    hints, reads = [False] * (2 if kind == "Transformer" else 1), []
    for inputs in (bare, masked):
        with count_work.count() as cost, fastattn.explain() as log:
            ours(*inputs, *hints)
        reads.append(cost.host_reads)
        assert packed(log)[-1]
    assert reads[0] == reads[1] > 0


def test_layers_with_rms_norm_are_packed(backend):
    ours, inputs = small("Transformer", norm_first=backend == "triton"), translation()
    for name, module in [*ours.named_modules()]:
        if isinstance(module, nn.LayerNorm):
            ours.set_submodule(name, nn.RMSNorm(WIDTH, 1e-5, device=DEVICE))
    assert_unpads(ours, inputs, inputs["tgt_key_padding_mask"], [True, True])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_host_lengths_stay_on_the_host_under_a_default_device(as_tensor):
    ours, inputs = fastattn.convert(small("Transformer"), unpad=True), translation()
    lengths = {name: torch.tensor(n) if as_tensor else n for name, n in HOST_LENGTHS.items()}
    expected = ours(**inputs)
    with torch.device("meta" if DEVICE.type == "cpu" else DEVICE), fastattn.explain() as log:
        output = ours(**inputs, **lengths)
    assert_close(output, expected)
    assert packed(log) == [True, True]


@torch.no_grad()
def test_none_computes_padding_under_a_default_device_as_torch_does(backend):
    inputs = arguments("TransformerEncoder", MASKS["trailing"])
    ours, stock = (model.eval() for model in twins("TransformerEncoder", layers=1))
    with torch.device(DEVICE):
        assert_close(ours(*inputs), stock(*inputs))
