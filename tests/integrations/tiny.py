"""A tiny random model of each family that `convert` knows, and the rule that holds it to stock."""

import copy

import pytest
import torch

import fastattn
from fastattn.testing.accuracy import judge
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")

VOCABULARY, PAD = 40, 1
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}


def settings(family, width, heads, layers, dropout):
    """The task, the model type and its config."""
    bert = {
        "hidden_size": width, "num_attention_heads": heads, "intermediate_size": 4 * width,
        "num_hidden_layers": layers, "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout, "initializer_range": width**-0.5,
    }  # fmt: skip
    bart = TOKENS | {"d_model": width, "dropout": dropout, "attention_dropout": dropout}
    bart |= {"decoder_start_token_id": 2, "init_std": width**-0.5, "forced_eos_token_id": None}
    for side in ("encoder", "decoder"):
        bart |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
        bart |= {f"{side}_ffn_dim": 4 * width, f"{side}_layerdrop": 0.0}
    t5 = TOKENS | {
        "d_model": width, "num_heads": heads, "d_kv": width // heads, "d_ff": 4 * width,
        "num_layers": layers, "dropout_rate": dropout, "decoder_start_token_id": PAD,
    }  # fmt: skip
    distilbert = TOKENS | {
        "dim": width, "n_heads": heads, "hidden_dim": 4 * width, "n_layers": layers,
        "dropout": dropout, "attention_dropout": dropout, "initializer_range": width**-0.5,
    }  # fmt: skip
    sound = {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
    gated = {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_heads": heads + 1,
    }
    return {
        "bert": ("MaskedLM", "bert", TOKENS | bert),
        "roberta": ("MaskedLM", "roberta", TOKENS | bert),
        "xlm_roberta": ("MaskedLM", "xlm-roberta", TOKENS | bert),
        "distilbert": ("MaskedLM", "distilbert", distilbert),
        "vit": ("ImageClassification", "vit", bert | {"image_size": 4, "patch_size": 2}),
        "bart": ("Seq2SeqLM", "bart", bart),
        "marian": ("Seq2SeqLM", "marian", bart | {"activation_function": "swish"}),
        "mbart": ("Seq2SeqLM", "mbart", bart),
        "m2m_100": ("Seq2SeqLM", "m2m_100", bart),
        "whisper": ("SpeechSeq2Seq", "whisper", bart | sound),
        "t5": ("Seq2SeqLM", "t5", t5),
        "flan_t5": ("Seq2SeqLM", "t5", t5 | gated),
    }[family]


MASKED = ["bert", "roberta", "xlm_roberta", "distilbert"]
SEQ2SEQ = ["bart", "marian", "mbart", "m2m_100", "whisper", "t5", "flan_t5"]
FAMILIES = [*MASKED, "vit", *SEQ2SEQ]


def build(family, layers=1, width=16, heads=2, dropout=0.0, task=None, attention="sdpa", **changes):
    """In training mode. No bias is zero and no norm's weight is one, as they would be when new."""
    torch.manual_seed(0)
    default, name, sizes = settings(family, width, heads, layers, dropout)
    config = transformers.AutoConfig.for_model(name, **sizes | changes)
    auto = getattr(transformers, f"AutoModelFor{task or default}")
    model = auto.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name == "final_logits_bias":
                tensor += 0.2 * torch.randn_like(tensor)
    return model.to(DEVICE).train()


def real(lengths, length=None):
    lengths = torch.tensor(lengths)
    return torch.arange(length or int(lengths.max())) < lengths[:, None]


def batch(model, source=(7, 3), target=(2, 5), left=False):
    """As the collators of transformers make it: a mask for the source, and -100 in the labels."""
    generator, config = torch.Generator().manual_seed(2), model.config

    def words(mask, fill):
        return torch.randint(3, VOCABULARY, mask.shape, generator=generator).masked_fill(
            ~mask, fill
        )

    mask = real(source).flip(1) if left else real(source)
    inputs = {"input_ids": words(mask, PAD), "attention_mask": mask.long()}
    if config.model_type == "vit":
        shape = len(source), 3, config.image_size, config.image_size
        inputs = {"pixel_values": torch.randn(shape, generator=generator)}
        inputs["labels"] = torch.arange(len(source)) % 2
    elif config.model_type == "whisper":
        shape = len(source), 4, 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(shape, generator=generator)}
    if config.model_type != "vit":
        inputs["labels"] = words(real(target) if config.is_encoder_decoder else mask, -100)
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def results(model, inputs, autocast=None):
    dtype = next(model.parameters()).dtype
    inputs = {
        name: each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in inputs.items()
    }
    model.zero_grad()
    torch.manual_seed(3)
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss} | gradients


def assert_as_stock(ours, stock, inputs, autocast=None):
    """The loss and every gradient obey the accuracy rule. Returns what `explain()` heard."""
    with fastattn.explain() as choices:
        if fastattn.backend.current() == "triton":
            fused = results(ours, inputs, autocast)
        else:  # these are torch's operators, and float64 takes the luck out of their rounding
            fused = {name: each.float() for name, each in results(ours.double(), inputs).items()}
            ours.float()
    unfused, exact = results(stock, inputs, autocast), results(widened(stock), inputs)
    assert fused.keys() == exact.keys() and len(exact) > 2
    if autocast is not None:  # in float32, the error of one number can be next to zero by chance
        for each in (fused, unfused):
            each["loss"] = each["loss"].to(autocast)
    verdicts = [judge(name, fused[name], unfused[name], exact[name]) for name in exact]
    assert all(each.ok for each in verdicts), [str(each) for each in verdicts if not each.ok]
    return choices


def widened(model):
    return copy.deepcopy(model).double()


def converted(model, **options):
    return fastattn.convert(copy.deepcopy(model), **options)


def stacks_with_padding(family):
    return {"vit": 0, "whisper": 1}.get(family, 1 if family in MASKED else 2)


def packed_stacks(choices):
    return sum(choice.reason == "the stack runs packed" for choice in choices)


def called(choices):
    return [choice.reason for choice in choices if "has to be called" in choice.reason]
