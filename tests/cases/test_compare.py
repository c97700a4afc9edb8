"""Inputs on which `compare` could mislead: by a false pass, a false failure or a false figure.

    python -m tests.cases.test_compare [SEEDS]

prints how often it passes right runs and catches a planted fault, on 30 seeds unless told.
"""

import tests.conftest  # noqa: F401  (it installs the interpreter)

# isort: split

import sys

import pytest
import torch
from torch import nn

import fastattn
from fastattn.cli import main
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")

PAD, MASK, VOCABULARY = 0, 1, 50


def encoder():
    layer = nn.TransformerEncoderLayer(32, 1, 48, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(DEVICE)
    padding = text()["attention_mask"] == 0
    return model, {"src": torch.randn(2, 8, 32, device=DEVICE), "src_key_padding_mask": padding}


def bert(kind="BertModel"):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=48, max_position_embeddings=16, pad_token_id=PAD,
    )  # fmt: skip
    return getattr(transformers, kind)(config).to(DEVICE), text()


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=32, num_layers=1, num_heads=1, d_ff=48,
        decoder_start_token_id=PAD,
    )  # fmt: skip
    labels = text((6, 6))["input_ids"]
    return transformers.T5ForConditionalGeneration(config).to(DEVICE), text() | {"labels": labels}


def gptj():
    """Its attention and its feed-forward run side by side, which no `Block` describes."""
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPTJConfig(vocab_size=VOCABULARY, use_cache=False, rotary_dim=8, **sizes)
    return transformers.GPTJModel(config).to(DEVICE), text()


def text(lengths=(8, 3)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(MASK + 1, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(DEVICE), "attention_mask": mask.to(DEVICE)}


class Around(nn.Module):
    """A user's code, `run(*models, *inputs)`, round some models."""

    def __init__(self, run, *models):
        super().__init__()
        self.run, self.models = run, nn.ModuleList(models)

    def forward(self, *inputs):
        return self.run(*self.models, *inputs)


def words(result):
    return " ".join(str(result).split())


# Faults, and right runs


class Planted(nn.Module):
    """Once it is converted, one parameter's gradient is too large by `fault`."""

    def __init__(self, model, name, fault):
        super().__init__()
        self.model, self.name, self.fault, self.hooked = model, name, fault, None
        self.classes = [type(module) for module in model.modules()]

    def forward(self, **inputs):
        parameter = self.model.get_parameter(self.name)
        is_converted = self.classes != [type(module) for module in self.model.modules()]
        if is_converted and self.hooked != id(parameter):
            self.hooked = id(parameter)
            parameter.register_hook(lambda gradient: gradient * (1 + self.fault))
        return self.model(**inputs)


MODELS = encoder, bert, t5


def trial(seed, autocast, fault=0.0):
    """The seed picks the model, its weights, its inputs and the gradient that has the fault."""
    torch.manual_seed(seed)
    model, inputs = MODELS[seed % len(MODELS)]()
    names = [name for name, _ in model.named_parameters() if "key.bias" not in name]  # it gets 0
    name = names[torch.randint(len(names), ())]
    return fastattn.compare(Planted(model, name, fault), kwargs=inputs, autocast=autocast)


# On one pass, seed 11's T5 would miss by the rounding of its position bias's gradient.
@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in (0, 11))])
def test_a_right_run_passes_and_a_fault_of_2_percent_fails(kernels, seed):
    assert trial(seed, None).agrees
    result = trial(seed, None, 0.02)
    assert not result.agrees and "disagrees with stock in 1 of" in words(result)
    assert "It is a near miss" not in words(result)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_right_run_passes_under_autocast(kernels, seed):
    result = trial(seed, torch.bfloat16)
    assert result.agrees and "each error is taken over 4 passes" in words(result)


def test_a_near_miss_is_a_miss_and_is_called_one(kernels):
    def compared(fault):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True, device=DEVICE)
        inputs = {"src": torch.randn(1, 8, 16, device=DEVICE)}
        model = Planted(layer, "linear2.weight", fault)
        return fastattn.compare(model, kwargs=inputs, autocast=torch.bfloat16)

    verdicts = {each.ours.name: each.ours for each in compared(0.0).agreements["dropout off"]}
    result = compared(1.2 * verdicts["model.linear2.weight gradient"].allowed)
    assert not result.agrees and "It is a near miss" in words(result)


class Spoiled(nn.Module):
    """Once it is converted, its output is too large by `fault`, but only on its first weights."""

    def __init__(self, fault):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True)
        self.fault, self.scale = fault, nn.Parameter(torch.ones(()))
        self.to(DEVICE)

    def forward(self, x):
        is_converted = type(self.layer) is not nn.TransformerEncoderLayer
        return self.layer(x) * (1 + self.fault * (is_converted and float(self.scale) == 1))


def test_a_miss_in_one_pass_is_named_or_fails():
    def compared(fault):
        model = Spoiled(fault)
        with torch.no_grad():  # so that the allowance is about 2 eps, and a pool would pass
            model.layer.norm2.bias.fill_(100)
        return fastattn.compare(model, torch.randn(1, 8, 16, device=DEVICE), train=False)

    right, eps = compared(0.0), torch.finfo(torch.float32).eps
    assert right.agrees and not right.near_misses and "near miss" not in words(right)
    near = compared(3 * eps)
    assert near.agrees and [miss.name for miss in near.near_misses] == ["output"]
    assert "near misses" in words(near) and "- output: error" in words(near)
    gross = compared(8 * eps)
    assert not gross.agrees and "near miss" not in words(gross)


@pytest.mark.parametrize("threshold", [0.99, -0.99])
def test_a_model_may_take_another_branch_in_a_later_pass(threshold):
    """The head runs only in the first pass, or only after it."""

    def gated(layer, head, gate, x):
        is_open = -1 < gate.weight < 1 if threshold > 0 else gate.weight < -1
        return head(layer(x)) if is_open else layer(x)

    layer = nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True)
    model = Around(gated, layer, nn.Linear(16, 16), nn.PReLU(init=threshold)).to(DEVICE)
    result = fastattn.compare(model, torch.randn(1, 4, 16, device=DEVICE))
    names = [each.ours.name for each in result.agreements["dropout off"]]
    assert result.agrees and "models.1.weight gradient" in names


def test_the_command_gives_a_language_model_two_passes(kernels, tmp_path, capsys, monkeypatch):
    """Even on inputs that are large enough for one."""
    model, inputs = bert()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("fastattn.cli.pretrained.make_inputs", lambda *_: inputs)
    monkeypatch.setattr("fastattn.comparison.judging.ENOUGH", 1)
    assert main(["compare", "--model", str(tmp_path), "--dtype", "float32"]) == 0
    assert "each error is taken over 2 passes" in capsys.readouterr().out


def test_a_decoder_layers_activation_module_is_the_one_judged(kernels):
    layer = nn.TransformerDecoderLayer(16, 1, 16, 0.0, nn.PReLU(), batch_first=True).to(DEVICE)
    x = torch.randn(1, 4, 16, device=DEVICE)
    result = fastattn.compare(layer, (x, x))
    names = [each.ours.name for each in result.agreements["dropout off"]]
    assert result.agrees and "activation.weight gradient" in names


# Padding


def test_outputs_that_differ_over_the_padding_are_named(kernels):
    def tagging(model, inputs):
        states = model(**inputs)
        real = ~inputs["src_key_padding_mask"][..., None]
        return {"vectors": states, "masked": states * real, "tags": states.argmax(-1)}

    model, inputs = encoder()
    result = fastattn.compare(Around(tagging, model), (inputs,), train=False, unpad=True)
    assert result.agrees and result.changed_padding == ["output.vectors", "output.tags"]
    assert "Over the padding, unpadding changes output.vectors, output.tags" in words(result)


@pytest.mark.parametrize("last", [MASK, PAD])
def test_colberts_query_vectors_agree_or_are_named(kernels, last):
    """Its queries end in tokens that the mask hides, and whose outputs it searches with."""
    model, inputs = bert()
    inputs["input_ids"][1, 3:] = torch.tensor([MASK] * 4 + [last])
    result = fastattn.compare(model, kwargs=inputs, train=False, unpad=True)
    assert result.agrees and result.changed_padding == ["output.last_hidden_state"] * (last == PAD)


@pytest.mark.parametrize("last", [MASK, PAD])
def test_a_fault_at_masked_positions_that_are_computed_fails(kernels, last):
    def spoiled(model, inputs):
        fault = 0.5 * (type(model) is not transformers.BertModel)
        return model(**inputs)[0] * (1 + fault * (inputs["input_ids"] == MASK)[..., None])

    model, inputs = bert()
    inputs["input_ids"][1, 3:] = torch.tensor([MASK] * 4 + [last])
    assert not fastattn.compare(Around(spoiled, model), (inputs,), train=False, unpad=True).agrees


@pytest.mark.parametrize("length", [8, 6])
@pytest.mark.parametrize("fault", [0.0, 0.5])
def test_what_one_batch_skips_is_judged_in_another_of_its_shape(kernels, length, fault):
    def spoiled(model, short, long):
        wrong = (1 - short["attention_mask"]) * (type(model) is not transformers.BertModel)
        return model(**short)[0], model(**long)[0] * (1 + fault * wrong[..., None])

    model, short = bert()
    batches = short, text((8, length))
    result = fastattn.compare(Around(spoiled, model), batches, train=False, unpad=True)
    assert result.agrees == (not fault)
    assert result.changed_padding == ["output[0]", "output[1]"][: 1 + (length < 8)]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_own_zeros_over_the_padding_agree(kernels):
    _, inputs = encoder()
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 1)
    with torch.no_grad():
        assert not model.to(DEVICE).eval()(**inputs)[inputs["src_key_padding_mask"]].any()
    result = fastattn.compare(model, kwargs=inputs, train=False)
    assert result.agrees and not result.changed_padding


@pytest.mark.parametrize("options", [{"unpad": True}, {"token_budget": 7}])
def test_skipped_positions_are_found_with_the_length_first(kernels, options):
    layer = nn.TransformerEncoderLayer(16, 1, 16, 0.0)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).to(DEVICE)
    padding = text((3, 1, 2))["attention_mask"] == 0
    inputs = {"src": torch.randn(3, 3, 16, device=DEVICE), "src_key_padding_mask": padding}
    result = fastattn.compare(model, kwargs=inputs, train=False, **options)
    assert result.agrees and result.changed_padding == ["output"]


def test_zeros_over_the_padding_of_a_stack_that_cannot_pack_are_named(kernels):
    model, inputs = encoder()
    inputs["mask"] = torch.eye(8, dtype=torch.bool, device=DEVICE).roll(1, 1)
    result = fastattn.compare(model, kwargs=inputs, train=False, unpad=True)
    assert result.agrees and result.changed_padding == ["output"]


def test_skipped_positions_are_found_behind_a_last_norm(kernels):
    model, inputs = t5()
    result = fastattn.compare(model, kwargs=inputs, train=False, unpad=True)
    assert result.agrees and result.changed_padding == ["output.encoder_last_hidden_state"]


def test_a_wrong_output_is_not_taken_for_padding_where_no_label_is(kernels):
    def spoiled(model, inputs):
        logits = model(**inputs).logits.clone()
        logits[0, 5] += type(model.bert) is not transformers.BertModel
        return logits

    model, inputs = bert("BertForMaskedLM")
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100).index_fill(
        1, torch.tensor(1, device=DEVICE), 7
    )
    assert not fastattn.compare(Around(spoiled, model), (inputs,), train=False, unpad=True).agrees


PASSING_ON = {
    "a call": lambda model, a, b: model(**a)[0],
    "forward": lambda model, a, b: model.forward(**a)[0],
    "results kept in the dict": lambda model, a, b: a.update(states=model.forward(**a)[0]) or a,
    "two batches": lambda model, a, b: (model(**a)[0], model(**b)[0]),
}


@pytest.mark.filterwarnings("error:The .grad attribute")
@pytest.mark.parametrize("way", PASSING_ON)
def test_skipped_positions_are_found_however_the_model_is_called(kernels, way):
    model, inputs = bert()
    result = fastattn.compare(Around(PASSING_ON[way], model), (inputs, text((2, 5))), unpad=True)
    assert result.agrees and len(result.changed_padding) == 1 + (way == "two batches")


def test_a_mask_that_blinds_a_scored_query_is_advised_against(kernels):
    model, inputs = t5()
    mask = torch.ones_like(inputs["labels"])
    result = fastattn.compare(model, kwargs=inputs | {"decoder_attention_mask": mask}, train=False)
    assert "Change decoder_attention_mask" not in words(result)
    mask[:, 0] = 0
    result = fastattn.compare(model, kwargs=inputs | {"decoder_attention_mask": mask}, train=False)
    assert "Change decoder_attention_mask" in words(result)


# Checkpointing, and what isn't converted


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointing_with_dropout_agrees_and_is_counted_as_it_runs(kernels, reentrant):
    model, inputs = bert()
    plain = fastattn.compare(model, kwargs=inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    result = fastattn.compare(model, kwargs=inputs)
    assert result.agrees and not plain.unplanned
    assert result.stock.saved_bytes < plain.stock.saved_bytes / 2
    with fastattn.explain() as choices:
        fastattn.convert(model).train()(**inputs)[0].sum().backward()
    assert set(result.unplanned) == {choice.reason for choice in choices if choice.op == "plan"}
    assert ("No plan:" in words(result)) == bool(result.unplanned)


def test_a_model_of_which_nothing_is_converted_is_told_so_first(tmp_path, capsys):
    model, inputs = gptj()
    result = fastattn.compare(model, kwargs=inputs)
    assert not result.converted and words(result).startswith("Nothing was converted")
    assert "GPTJBlock" in words(result) and "agree" not in words(result)
    assert result.ours.launches is None

    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "image_size": 8}
    transformers.ResNetModel(transformers.ResNetConfig(**sizes)).save_pretrained(tmp_path)
    assert main(["compare", "--model", str(tmp_path), "--batch", "2"]) == 0
    assert "Nothing was converted" in capsys.readouterr().out


def test_a_part_that_is_not_converted_shows_no_slowdown(kernels):
    """The CPU's attention stores its scores where there is dropout, and a GPU's doesn't."""
    (small, inputs), (large, _) = bert(), gptj()
    model = Around(lambda a, b, short, long: (a(**short)[0], b(**long)[0]), small, large)
    result = fastattn.compare(model, (inputs, text((256,))))
    assert result.agrees and result.ours.launches < result.stock.launches
    assert result.ours.saved_bytes < 1.05 * result.stock.saved_bytes


def test_an_adapter_that_has_to_be_called_is_named(kernels):
    peft = pytest.importorskip("peft")
    model, inputs = bert()
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, use_dora=True, target_modules=["query"])
    )
    result = fastattn.compare(model, kwargs=inputs, train=False)
    (obstacle,) = {part.obstacle for part in result.parts}
    assert result.agrees and "attention.self.query has to be called" in obstacle


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 30)
    for autocast in (None, torch.bfloat16):
        passed = sum(trial(seed, autocast).agrees for seed in seeds)
        caught = sum(not trial(seed, autocast, 0.02).agrees for seed in seeds)
        print(f"{autocast=}: of {len(seeds)}, {passed} right runs pass, {caught} faults are caught")
