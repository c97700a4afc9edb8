"""A random transformers model of each of a few families, at any size, and its batches."""

import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fastattn.bench.contenders import Unavailable, installed
from fastattn.cli.pretrained import checkpoint_layers

PAD = 1
MASKED = ["bert", "roberta", "xlm_roberta", "distilbert"]
SEQ2SEQ = ["bart", "marian", "mbart", "m2m_100", "whisper", "t5", "flan_t5"]
Q_AND_V = ["q", "v", "query", "value"]
FAMILIES = [*MASKED, "vit", *SEQ2SEQ]
ROTARY = ["modernbert", "qwen3"]
# How many of Multi30k's validation sentences (Elliott et al., 2016) have 0, 1, 2 ... tokens: the
# English ones by BERT's tokenizer, and the German ones by T5's.
ENGLISH = (
    0, 0, 0, 0, 0, 0, 1, 0, 2, 20, 43, 81, 90, 115, 98, 108, 82, 82, 65, 64, 42, 31, 20, 17, 17, 6,
    7, 4, 2, 6, 4, 2, 1, 1, 2, 0, 1,
)  # fmt: skip
GERMAN = (
    0, 0, 0, 0, 0, 1, 0, 2, 3, 8, 12, 24, 43, 44, 56, 62, 67, 62, 58, 60, 58, 40, 56, 43, 52, 41,
    40, 26, 23, 20, 16, 12, 13, 7, 11, 10, 9, 8, 9, 0, 4, 2, 0, 2, 3, 0, 3, 0, 1, 0, 2, 0, 1,
)  # fmt: skip


def _settings(
    family: str, width: int, heads: int, layers: int, dropout: float
) -> tuple[str, str, dict[str, Any]]:
    """The task, the model type and its config."""
    tokens = {"vocab_size": 40, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
    bert = {
        "hidden_size": width, "num_attention_heads": heads, "intermediate_size": 4 * width,
        "num_hidden_layers": layers, "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout, "initializer_range": width**-0.5,
    }  # fmt: skip
    bart = tokens | {"d_model": width, "dropout": dropout, "attention_dropout": dropout}
    bart |= {"decoder_start_token_id": 2, "init_std": width**-0.5, "forced_eos_token_id": None}
    for side in ("encoder", "decoder"):
        bart |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
        bart |= {f"{side}_ffn_dim": 4 * width, f"{side}_layerdrop": 0.0}
    t5 = tokens | {
        "d_model": width, "num_heads": heads, "d_kv": width // heads, "d_ff": 4 * width,
        "num_layers": layers, "dropout_rate": dropout, "decoder_start_token_id": PAD,
    }  # fmt: skip
    distilbert = tokens | {
        "dim": width, "n_heads": heads, "hidden_dim": 4 * width, "n_layers": layers,
        "dropout": dropout, "attention_dropout": dropout, "initializer_range": width**-0.5,
    }  # fmt: skip
    sound = {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
    gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    qwen3 = tokens | {
        "hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": heads // 2,
        "head_dim": width // heads, "intermediate_size": 3 * width, "num_hidden_layers": layers,
        "attention_dropout": dropout, "initializer_range": width**-0.5, "use_cache": False,
    }  # fmt: skip
    modernbert = tokens | {
        "hidden_size": width, "num_attention_heads": heads, "intermediate_size": 3 * width // 2,
        "num_hidden_layers": layers, "attention_dropout": dropout, "mlp_dropout": dropout,
        "initializer_range": width**-0.5, "cls_token_id": 0, "sep_token_id": 2,
    }  # fmt: skip
    return {
        "modernbert": ("MaskedLM", "modernbert", modernbert),
        "qwen3": ("CausalLM", "qwen3", qwen3),
        "bert": ("MaskedLM", "bert", tokens | bert),
        "roberta": ("MaskedLM", "roberta", tokens | bert),
        "xlm_roberta": ("MaskedLM", "xlm-roberta", tokens | bert),
        "distilbert": ("MaskedLM", "distilbert", distilbert),
        "vit": ("ImageClassification", "vit", bert | {"image_size": 4, "patch_size": 2}),
        "bart": ("Seq2SeqLM", "bart", bart),
        "marian": ("Seq2SeqLM", "marian", bart | {"activation_function": "swish"}),
        "mbart": ("Seq2SeqLM", "mbart", bart),
        "m2m_100": ("Seq2SeqLM", "m2m_100", bart),
        "whisper": ("SpeechSeq2Seq", "whisper", bart | sound),
        "t5": ("Seq2SeqLM", "t5", t5),
        "flan_t5": ("Seq2SeqLM", "t5", t5 | gated | {"num_heads": heads + 1}),  # wider inside
    }[family]


def build(
    family: str, layers: int = 1, width: int = 16, heads: int = 2, dropout: float = 0.0,
    task: str | None = None, attention: str = "sdpa", **changes: Any,
) -> Any:  # fmt: skip
    """In training mode. `changes` go into its config."""
    import transformers  # late: it imports Triton

    default, name, sizes = _settings(family, width, heads, layers, dropout)
    config = transformers.AutoConfig.for_model(name, **sizes | changes)
    auto = getattr(transformers, f"AutoModelFor{task or default}")
    return auto.from_config(config, attn_implementation=attention).train()


def prepared(model: Any, lora: Any = None, checkpoints: bool = False, dropout: float = 0.0) -> Any:
    """For fine-tuning, with PEFT's adapters on the targets `lora`. Neither A nor B is zero."""
    if checkpoints:
        checkpoint_layers(model)
    if lora is not None:
        import peft

        options = {"r": 16, "lora_dropout": dropout, "init_lora_weights": False}
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=lora, **options), model)
    return model


def patch_with_liger(model: Any) -> Any:
    """Liger-Kernel also patches the family's module. Here that lasts only for a call."""
    family, modeling = model.config.model_type, sys.modules[type(model).__module__]
    patches = installed("liger_kernel.transformers.monkey_patch", "MODEL_TYPE_TO_APPLY_LIGER_FN")
    if family not in patches:
        raise Unavailable(f"Liger-Kernel has no patch for {family}")
    stock = dict(vars(modeling))
    patches[family](model=model)
    changed = {name: each for name, each in vars(modeling).items() if each is not stock[name]}
    vars(modeling).update(stock)
    model.forward = mock.patch.multiple(modeling, **changed)(model.forward)
    return model


def real(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def batch(
    model: Any, source: Sequence[int] = (7, 3), target: Sequence[int] = (2, 5), left: bool = False
) -> dict[str, Tensor]:
    """As the collators of transformers make it: a mask for the source, and -100 in the labels."""
    generator, config = torch.Generator().manual_seed(2), model.config

    def words(mask: Tensor, fill: int) -> Tensor:
        drawn = torch.randint(3, config.vocab_size, mask.shape, generator=generator)
        return drawn.masked_fill(~mask, fill)

    mask = real(source).flip(1) if left else real(source)
    if config.model_type == "vit":
        shape = len(source), 3, config.image_size, config.image_size
        inputs = {"pixel_values": torch.randn(shape, generator=generator)}
    elif config.model_type == "whisper":
        shape = len(source), config.num_mel_bins, 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(shape, generator=generator)}
    else:
        inputs = {"input_ids": words(mask, PAD), "attention_mask": mask.long()}
    if type(model).__name__.endswith(("ImageClassification", "SequenceClassification")):
        inputs["labels"] = torch.arange(len(source)) % 2
    else:
        inputs["labels"] = words(real(target) if config.is_encoder_decoder else mask, -100)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}
