"""Converted pretrained models give stock's tokens, embeddings and losses."""

import copy
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

import fastattn
from tests.helpers import DEVICE
from tests.integrations.tiny import called, converted, packed_stacks, transformers

pytestmark = pytest.mark.download

TEXTS = ["translate English to German: A dog runs on the beach.", "summarize: Good morning"]
# No person's voice: eSpeak NG reads "The dog runs in the water", resampled to 16 kHz.
CLIP = Path(__file__).with_name("synthetic_speech.wav")


def load(auto, name, **options):
    try:
        return getattr(transformers, auto).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")


def fused_attentions(choices):
    """How many ran, where no layer or part of one kept its code."""
    assert not called(choices)
    return sum(choice.op in ("attention", "varlen_attention") for choice in choices)


def assert_generates_as_stock(stock, inputs, packed):
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    expected = stock.to(DEVICE).generate(**inputs.to(DEVICE), **options)
    with fastattn.explain() as choices:
        outputs = fastattn.convert(stock, unpad=True).generate(**inputs, **options)
    assert choices and not called(choices) and packed_stacks(choices) == packed
    assert torch.equal(outputs.sequences, expected.sequences) and len(outputs.logits) > 1
    torch.testing.assert_close(outputs.logits, expected.logits, rtol=1e-4, atol=1e-3)
    return choices


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_generates_stocks_tokens(name):
    inputs = load("AutoTokenizer", name)(TEXTS, padding=True, return_tensors="pt")
    assert_generates_as_stock(load("AutoModelForSeq2SeqLM", name), inputs, packed=1)


@pytest.mark.slow
def test_flan_t5_with_lora_and_checkpointing_trains_as_stock_does(tmp_path):
    peft, name = pytest.importorskip("peft"), "google/flan-t5-small"
    pytest.importorskip("accelerate")
    tokenizer, base = load("AutoTokenizer", name), load("AutoModelForSeq2SeqLM", name)
    for module in base.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    targets = "Ein Hund rennt am Strand entlang.", "Hallo"
    rows = [dict(tokenizer(x, text_target=y)) for x, y in zip(TEXTS, targets, strict=True)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=3, optim="sgd", learning_rate=2.0,
        gradient_checkpointing=True, logging_steps=1, save_strategy="no", report_to=[],
        disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip

    def trained(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="SEQ_2_SEQ_LM")
        model = peft.get_peft_model(model, config)
        (trainer := transformers.Trainer(model, arguments, collator, rows)).train()
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    _, expected = trained(copy.deepcopy(base))
    with fastattn.explain() as choices:
        ours, losses = trained(converted(base, unpad=True, fused_loss=True))
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] < 0.95 * losses[0]
    assert packed_stacks(choices) == 6 and "add_low_rank" in {choice.op for choice in choices}

    ours.save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").to(DEVICE)
    inputs = collator(rows).to(DEVICE)
    torch.testing.assert_close(stock(**inputs).loss, ours.eval()(**inputs).loss, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_gpt2_generates_stocks_tokens():
    name = "distilbert/distilgpt2"
    tokenizer = load("AutoTokenizer", name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(["A dog runs on the beach and", "Good"], padding=True, return_tensors="pt")
    choices = assert_generates_as_stock(load("AutoModelForCausalLM", name), inputs, packed=0)
    assert fused_attentions(choices) == 6 * 8


def test_whisper_generates_stocks_tokens():
    name, chirp = "openai/whisper-tiny", (torch.arange(16_000) / 300).square().sin().numpy()
    inputs = load("AutoFeatureExtractor", name)(chirp, sampling_rate=16_000, return_tensors="pt")
    stock = load("AutoModelForSpeechSeq2Seq", name)
    stock.generation_config.language = "en"  # detecting it would run the encoder twice
    assert_generates_as_stock(stock, inputs, packed=0)


def test_minilm_gives_its_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = load("AutoTokenizer", name)(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    stock = load("AutoModel", name).to(DEVICE)

    def embed(model):
        states = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    with fastattn.explain() as choices:
        torch.testing.assert_close(embed(converted(stock, unpad=True)), embed(stock))
    assert packed_stacks(choices) == 1


@pytest.mark.slow
@torch.no_grad()
def test_wav2vec2_gives_stocks_transcript():
    name = "facebook/wav2vec2-base-960h"
    with wave.open(str(CLIP)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    processor, model = load("AutoProcessor", name), load("AutoModelForCTC", name).to(DEVICE)
    inputs = processor(sound, sampling_rate=16_000, return_tensors="pt").to(DEVICE)
    expected = model(**inputs).logits
    with fastattn.explain() as choices:
        logits = fastattn.convert(model)(**inputs).logits
    assert fused_attentions(choices) == 12
    ours, stocks = (processor.decode(each[0].argmax(-1)) for each in (logits, expected))
    assert ours == stocks and ours.startswith("THE DOG")
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_gives_stocks_features():
    model = load("AutoModel", "facebook/dinov2-small").to(DEVICE)
    images = torch.randn(2, 3, 8, 8, device=DEVICE)
    images = torch.nn.functional.interpolate(images, (70, 98), mode="bilinear")
    expected = model(images).last_hidden_state
    with fastattn.explain() as choices:
        features = fastattn.convert(model)(images).last_hidden_state
    assert fused_attentions(choices) == 12
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_a_small_llama_follows_stocks_losses():
    """Its first four layers, of which the loss falls fast."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs = load("AutoTokenizer", name)(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    stock = load("AutoModelForCausalLM", name, dtype=torch.float32, num_hidden_layers=4)
    stock.to(DEVICE).train().get_input_embeddings().requires_grad_(False)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
        for _ in range(3):
            (loss := model(**inputs).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    with fastattn.explain() as choices:
        ours = list(losses(converted(stock, unpad=True, fused_loss=True)))
    assert fused_attentions(choices) == 4 * 3 and packed_stacks(choices) == 3
    assert "linear_cross_entropy" in {choice.op for choice in choices}
    assert ours == pytest.approx(list(losses(stock)), rel=1e-4) and ours[-1] < 0.95 * ours[0]
