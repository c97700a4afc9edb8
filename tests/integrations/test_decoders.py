"""Decoder-only models: their loss, their padding on either side, and a cache nobody reads."""

import copy
import pickle

import pytest
import torch

import fastattn
from tests.integrations import tiny
from tests.integrations.tiny import assert_as_stock, assert_close, converted, packed_stacks

transformers = tiny.transformers

from tests.architectures.tiny import shrunk  # noqa: E402


def language_model(name, **changes):
    torch.manual_seed(0)
    sizes = shrunk(transformers.AutoConfig.for_model(name)) | {"pad_token_id": 1}
    sizes |= {key: 0.0 for key in vars(transformers.AutoConfig.for_model(name)) if "drop" in key}
    config = transformers.AutoConfig.for_model(name, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.08)
    return model.to(tiny.DEVICE)


def batch(left=False, lengths=(12, 5, 3)):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    ids = torch.randint(4, 90, real.shape).masked_fill(~real, 1)
    inputs = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~real, -100),
    }
    return {name: each.to(tiny.DEVICE) for name, each in inputs.items()}


@pytest.mark.parametrize("options", [{"unpad": True}, {"token_budget": 20}], ids=str)
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("name", ["gpt2", "opt", "qwen3", "gemma3_text", "granite"])
def test_the_fused_loss_shifts_and_caps_as_stocks_does(name, left, options):
    changes = {"gemma3_text": {"final_logit_softcapping": 0.7}, "granite": {"logits_scaling": 2.0}}
    stock = language_model(name, **changes.get(name, {}))
    ours, inputs = converted(stock, fused_loss=True, **options), batch(left)
    assert ours(**inputs).logits is None
    assert packed_stacks(assert_as_stock(ours, stock, inputs)) == 1
    inputs["num_items_in_batch"] = torch.tensor(7)
    assert_close(ours(**inputs).loss, stock(**inputs).loss)


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_on_the_kernels(kernels, left):
    stock = language_model("gemma3_text", final_logit_softcapping=0.7)
    choices = assert_as_stock(converted(stock, unpad=True, fused_loss=True), stock, batch(left))
    assert packed_stacks(choices) == 1
    assert ("linear_cross_entropy", "triton") in [choice[:2] for choice in choices]


@pytest.mark.parametrize("change", ["labels on padding", "a hole", "eager"])
def test_what_the_loss_reads_of_the_padding_is_stocks(change):
    stock = language_model("llama", attn_implementation="eager" if change == "eager" else "sdpa")
    inputs = batch(left=change == "eager")
    if change == "labels on padding":
        inputs["labels"] = inputs["input_ids"]
    if change == "a hole":
        inputs["attention_mask"][0, 4], inputs["labels"][0, 4] = 0, -100
    ours = converted(stock, unpad=True, fused_loss=True)
    with fastattn.explain() as choices:
        assert_close(tiny.results(ours, inputs), tiny.results(stock, inputs))
    assert not packed_stacks(choices)


@pytest.mark.parametrize("use_cache", [False, None])
@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_position_ids_part_sequences_just_where_they_do_in_stock(backend, name, use_cache):
    stock, ids = language_model(name), batch()["input_ids"][:1]
    positions = torch.tensor([[*range(10), 0, 1]], device=tiny.DEVICE)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": use_cache}
    choices = assert_as_stock(converted(stock, unpad=True, fused_loss=True), stock, inputs)
    assert any(each.op == "varlen_attention" for each in choices) == (use_cache is False)


def next_logits(model, inputs, cache):
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    return model(inputs["input_ids"][:, -1:], mask, past_key_values=cache).logits


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "way", [lambda c: c, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_cache_that_nobody_asked_for_is_filled_when_it_is_read(mode, way):
    stock, inputs = language_model("qwen3").eval().requires_grad_(False), batch(left=True)
    del inputs["labels"]
    ours = converted(stock, unpad=True)
    with mode():
        with fastattn.explain() as choices:
            cache = ours(**inputs)[1]
        assert packed_stacks(choices) == 1
        expected = next_logits(stock, inputs, stock(**inputs)[1])
        assert_close(next_logits(ours, inputs, way(cache)), expected)
    assert type(cache) is transformers.DynamicCache


@pytest.mark.parametrize("change", ["weight", "hook", "tokens"])
def test_that_cache_is_never_filled_by_another_model_or_from_other_tokens(change):
    ours, inputs = converted(language_model("qwen3").eval(), unpad=True), batch(left=True)
    del inputs["labels"]
    with torch.no_grad():
        cache, norm = ours(**inputs)[1], ours.model.layers[0].input_layernorm
        if change == "hook":
            norm.register_forward_hook(lambda *call: 2 * call[2])
        else:
            (norm.weight if change == "weight" else inputs["input_ids"]).add_(1)
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        cache.get_seq_length()


def test_that_cache_is_not_filled_with_other_dropout_masks():
    ours, inputs = converted(language_model("gpt2", embd_pdrop=0.5)), batch()
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        ours(inputs["input_ids"])[1].get_seq_length()
    assert ours(inputs["input_ids"], use_cache=True)[1].get_seq_length() == 12


def reversing(logits, labels, vocab_size, **keywords):
    logits.register_hook(torch.neg)
    return transformers.loss.loss_utils.ForCausalLMLoss(logits, labels, vocab_size)


@pytest.mark.parametrize("change", ["loss_function", "ignore_index", "shift_labels", "no mask"])
def test_a_loss_or_a_call_of_the_users_own_gets_stocks_logits_and_gradients(change):
    stock, inputs = language_model("llama"), batch()
    if change == "loss_function":
        stock.loss_function = reversing
    elif change == "ignore_index":
        inputs |= {"labels": inputs["labels"].clamp(min=0), "ignore_index": 0}
    elif change == "shift_labels":
        inputs["shift_labels"] = inputs["input_ids"].roll(-1, 1)
    else:
        del inputs["attention_mask"]
    ours = converted(stock, unpad=True, fused_loss=change != "no mask")
    assert_close(tiny.results(ours, inputs), tiny.results(stock, inputs))
    if change != "loss_function":
        assert_close(ours(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("pad", [1, 2])
def test_a_classifier_that_pools_by_the_pad_token_packs_only_that_token(pad):
    config, inputs = language_model("llama").config, batch()
    stock = transformers.AutoModelForSequenceClassification.from_config(config).to(tiny.DEVICE)
    inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, pad)
    inputs["labels"] = inputs["input_ids"][:, 0] % 2
    assert packed_stacks(assert_as_stock(converted(stock, unpad=True), stock, inputs)) == (pad == 1)


def test_a_shifted_loss_on_an_encoder_reads_the_last_of_the_left_padding():
    stock = language_model("bert", is_decoder=False)
    assert packed_stacks(assert_as_stock(converted(stock, unpad=True), stock, batch(True))) == 1


def test_a_model_that_drops_keywords_keeps_its_scored_stack_padded():
    config = transformers.AutoConfig.for_model("mvp")
    config = transformers.AutoConfig.for_model("mvp", **shrunk(config))
    stock = transformers.AutoModelForSeq2SeqLM.from_config(config).eval().to(tiny.DEVICE)
    inputs = batch()
    assert_close(converted(stock, unpad=True)(**inputs).loss, stock(**inputs).loss)


def test_cu_seq_lens_part_sequences_under_our_attention(backend):
    fastattn.integrations.transformers.register()
    stock, ids = language_model("qwen3", attn_implementation="fastattn"), batch()["input_ids"][:1]
    ours = converted(stock)
    for edges in ([0, 5, 12], [0, 2, 3, 9, 12]):
        offsets = torch.tensor(edges, dtype=torch.int32, device=tiny.DEVICE)
        inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
        inputs |= {"input_ids": ids, "labels": ids}
        with fastattn.explain() as choices:
            found = tiny.results(ours, inputs)
        assert_close(found, tiny.results(stock, inputs))
        assert not tiny.called(choices) and "varlen_attention" in {each.op for each in choices}


def test_a_number_among_the_keywords_reaches_our_attention():
    fastattn.integrations.transformers.register()
    stock, ids = language_model("llama", attn_implementation="fastattn"), batch()["input_ids"]
    assert_close(converted(stock)(ids, softcap=0.1).logits, stock(ids, softcap=0.1).logits)


def test_looking_for_tensors_in_the_outputs_fills_no_cache():
    accelerate = pytest.importorskip("accelerate")
    outputs = converted(language_model("gpt2", embd_pdrop=0.5))(batch()["input_ids"])
    assert accelerate.utils.convert_to_fp32(outputs)[1] is outputs[1]
    assert type(outputs[1]) is not transformers.DynamicCache


def test_nor_is_a_cache_filled_with_an_adapters_other_dropout_masks():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.5, target_modules=["k_proj"])
    ours = converted(peft.get_peft_model(language_model("qwen3"), config))
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        ours(batch()["input_ids"])[1].get_seq_length()
