"""Converted transformers models give stock's loss and gradients, padded and unpadded."""

import pytest
import torch

import fastattn
from benchmarks import families
from benchmarks.families import FAMILIES, MASKED, PAD, SEQ2SEQ, batch
from tests.integrations import tiny
from tests.integrations.tiny import (
    assert_as_stock,
    build,
    called,
    converted,
    packed_stacks,
    stacks_with_padding,
)


@pytest.mark.parametrize("unpad", [False, True], ids=["padded", "unpadded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_kernels(kernels, family, unpad):
    stock = build(family, layers=2 if family in ("bert", "t5") else 1, width=32)
    choices = assert_as_stock(converted(stock, unpad=unpad), stock, batch(stock, *tiny.MORE_TOKENS))
    assert not called(choices) and packed_stacks(choices) == unpad * stacks_with_padding(family)
    fused = {choice.op for choice in choices if choice.backend == "triton"}
    assert {"add_rms_norm" if "t5" in family else "add_layer_norm"} < fused
    assert ("gated_feed_forward" if family == "flan_t5" else "feed_forward") in fused


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "whisper", "flan_t5"])
def test_under_autocast_with_a_fused_loss(kernels, family):
    stock = build(family, layers=2 if family == "bert" else 1, width=64)
    ours = converted(stock, unpad=True, fused_loss=True)
    choices = assert_as_stock(ours, stock, batch(stock, (9, 4, 6), (5, 8, 3)), torch.bfloat16)
    assert ("linear_cross_entropy", "triton") in [choice[:2] for choice in choices]


@pytest.mark.parametrize("options", [{}, {"unpad": True}, {"token_budget": 12}], ids=str)
@pytest.mark.parametrize("family", MASKED + SEQ2SEQ)
def test_on_the_reference_with_a_fused_loss(family, options):
    stock = build(family, layers=2)
    ours, inputs = converted(stock, fused_loss=True, **options), batch(stock)
    with fastattn.use_backend("reference"):
        choices = assert_as_stock(ours, stock, inputs | {"num_items_in_batch": 3})
        assert ours(**inputs).logits is None
        assert ours.eval()(**inputs).logits.shape == (*inputs["labels"].shape, tiny.VOCABULARY)
    assert packed_stacks(choices) == bool(options) * stacks_with_padding(family)


def test_t5_with_a_token_budget_below_the_padded_length(kernels):
    stock = build("t5", width=32)
    inputs = batch(stock, (9, 7), (6, 9))
    for name, fill in (("input_ids", PAD), ("attention_mask", 0), ("labels", -100)):
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, 9), value=fill)
    assert packed_stacks(assert_as_stock(converted(stock, token_budget=17), stock, inputs)) == 2


@pytest.mark.parametrize("family", ["bert", "bart", "t5"])
def test_padding_on_the_left(family):
    stock = build(family)
    choices = assert_as_stock(converted(stock, unpad=True), stock, batch(stock, left=True))
    assert packed_stacks(choices) == stacks_with_padding(family)


def test_a_hole_keeps_only_a_stack_with_a_position_bias_padded():
    for family, packed in (("bart", 2), ("t5", 1)):
        stock = build(family)
        inputs = batch(stock)
        inputs["attention_mask"][0, 2] = 0
        inputs["labels"][1, 1] = -100  # later labels still depend on this position
        assert packed_stacks(assert_as_stock(converted(stock, unpad=True), stock, inputs)) == packed


def test_a_decoder_packs_by_its_own_mask():
    stock = build("mbart").eval()
    inputs = batch(stock)
    real = inputs.pop("labels") != -100
    inputs |= {"decoder_input_ids": real * 5, "decoder_attention_mask": real, "use_cache": False}
    with fastattn.explain() as choices:
        logits = converted(stock, unpad=True)(**inputs).logits
    assert packed_stacks(choices) == 2
    torch.testing.assert_close(logits[real], stock(**inputs).logits[real])


def test_labels_on_padding_are_computed_and_count_towards_a_budget():
    stock = build("bert")
    inputs = batch(stock)
    inputs["labels"] = inputs["input_ids"]
    choices = assert_as_stock(converted(stock, unpad=True, fused_loss=True), stock, inputs)
    assert any("every masked position is read" in choice.reason for choice in choices)
    assert packed_stacks(assert_as_stock(converted(stock, token_budget=14), stock, inputs)) == 1
    if inputs["labels"].is_cpu:  # on a GPU these are assertions, which end the process
        with pytest.raises(ValueError, match="masked ones that have a label"):
            converted(stock, token_budget=12)(**inputs)
        with pytest.raises(ValueError, match="more real tokens than token_budget"):
            converted(stock, token_budget=9)(**batch(stock))


@pytest.mark.parametrize("family", ["bert", "xlm_roberta", "distilbert", "t5"])
def test_a_token_classifier_packs_unless_its_padding_has_labels(family):
    stock = build(family, task="TokenClassification", classifier_dropout=0.0)
    ours, inputs = converted(stock, unpad=True), batch(stock)
    for fill, packed in ((-100, 1), (0, 0)):
        inputs["labels"] = torch.where(inputs["attention_mask"] == 1, inputs["input_ids"] % 2, fill)
        assert packed_stacks(assert_as_stock(ours, stock, inputs)) == packed


def test_a_loss_that_reads_padding_stays_padded(caplog):
    stock = build("bert", task="QuestionAnswering")
    inputs = batch(stock, left=True)
    inputs["start_positions"] = inputs["end_positions"] = inputs.pop("labels")[:, -1] % 3
    stock.__class__ = type("Mine", (type(stock),), {})
    choices = assert_as_stock(converted(stock, unpad=True), stock, inputs)
    assert not packed_stacks(choices)
    for told in (caplog.text, str(choices)):
        assert "its loss can read the outputs at padding" in told


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_classifier_packs_with_padding_on_either_side(family):
    stock = build(family, task="SequenceClassification", seq_classif_dropout=0.0)
    for ours in (converted(stock, unpad=True), converted(stock, token_budget=10)):
        for left in (False, True):
            assert packed_stacks(assert_as_stock(ours, stock, batch(stock, left=left))) == 1


@pytest.mark.parametrize(("family", "task"), [("bert", "TokenClassification"), ("t5", None)])
def test_a_subclassed_head_keeps_the_stack_that_it_scores_padded(caplog, family, task):
    stock = build(family, task=task, classifier_dropout=0.0)

    class Mine(type(stock)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    stock.__class__ = Mine
    inputs = batch(stock)
    if family == "t5":
        inputs |= {"decoder_attention_mask": inputs["labels"] != -100, "use_cache": False}
    inputs["labels"] = inputs["labels"].clamp(0, 1)
    choices = assert_as_stock(converted(stock, unpad=True), stock, inputs)
    assert packed_stacks(choices) == (family == "t5") and "not transformers' own" in caplog.text


def test_a_masked_start_token_still_predicts_the_first_word():
    stock = build("t5")
    inputs = batch(stock)
    shifted = stock.prepare_decoder_input_ids_from_labels(inputs.pop("labels"))
    mask = shifted != stock.config.pad_token_id
    assert not mask[:, 0].any()
    inputs |= {"decoder_input_ids": shifted, "decoder_attention_mask": mask, "use_cache": False}
    padded, unpadded = (converted(stock, unpad=each)(**inputs).logits for each in (False, True))
    torch.testing.assert_close(unpadded, padded)


def test_a_fused_loss_beside_a_wider_buffer_or_a_config_that_asks_for_tuples():
    stock = build("mbart")
    for weight in stock.parameters():  # as FSDP's mixed precision leaves it
        weight.data = weight.data.bfloat16()
    ours, inputs = converted(stock, fused_loss=True), batch(stock)
    expected = pytest.approx(stock(**inputs).loss.item(), rel=0.01)
    assert ours(**inputs).logits is None and ours(**inputs).loss.item() == expected
    ours.config.return_dict = False
    assert ours(**inputs)[0].item() == expected


@pytest.mark.parametrize("attention", ["sdpa", "eager", "fastattn"])
def test_masks_that_are_not_padding(attention):
    fastattn.integrations.transformers.register()
    stock, inputs = build("bert"), batch(build("bert"))
    ours = converted(build("bert", attention=attention), unpad=True)
    dense = torch.zeros(2, 1, 7, 7, device=tiny.DEVICE).masked_fill(
        torch.rand(2, 1, 7, 7, device=tiny.DEVICE) < 0.3, -1e4
    )
    assert not called(assert_as_stock(ours, stock, inputs | {"attention_mask": dense}))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=tiny.DEVICE)
    assert_as_stock(ours, stock, inputs | {"attention_mask": None, "position_ids": positions})


def test_bert_as_a_decoder_with_cross_attention():
    stock = build("bert", task="CausalLM", is_decoder=True, add_cross_attention=True)
    inputs = batch(stock)
    inputs["encoder_hidden_states"] = torch.randn(2, 4, 16, device=tiny.DEVICE)
    inputs["encoder_attention_mask"] = families.real((2, 4)).to(tiny.DEVICE)
    ours = converted(stock)
    fastattn.convert(ours.bert, unpad=True)
    choices = assert_as_stock(ours, stock, inputs)
    assert packed_stacks(choices) == 1 and not called(choices)


def test_layerdrop_skips_the_same_layers():
    stock = build("m2m_100", layers=3, encoder_layerdrop=0.4, decoder_layerdrop=0.4)
    inputs = batch(stock)
    assert packed_stacks(assert_as_stock(converted(stock, unpad=True), stock, inputs)) == 2
    assert any(p.grad is None for p in stock.model.encoder.layers.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_dropout_is_where_stock_has_it(family):
    """On a CPU both draw from the generator in the same order, and so drop the same units."""
    extra = {"activation_dropout": 0.2} if family in SEQ2SEQ and "t5" not in family else {}
    stock = build(family, dropout=0.3, **extra).cpu()
    inputs = {name: tensor.cpu() for name, tensor in batch(stock).items()}
    torch.testing.assert_close(
        tiny.results(converted(stock), inputs), tiny.results(stock, inputs), rtol=1e-4, atol=1e-5
    )


def test_float16_is_clamped_as_in_stock():
    stock = build("mbart").half().eval().model.encoder
    with torch.no_grad():
        stock.layers[0].fc2.bias[0] = torch.inf
    inputs = {"input_ids": torch.tensor([[3, 4]], device=tiny.DEVICE)}
    output = converted(stock)(**inputs).last_hidden_state
    torch.testing.assert_close(output, stock(**inputs).last_hidden_state, rtol=0, atol=1e-2)
