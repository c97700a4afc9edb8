"""A transformers model by name or from a folder, and a batch for it."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.bench.contenders import first_line, forced_logits
from fastattn.cli.terminal import UsageError

DECODED_TOKENS = 16  # of a speech model
NEW_TOKENS = 4


def load(name: str) -> nn.Module:
    """With the head that it was saved with."""
    try:
        import transformers
    except ImportError:
        raise UsageError("--model needs transformers: pip install 'transformers>=5.17'") from None
    if name.startswith(("/", ".")) and not Path(name).is_dir():  # no name on the hub does
        raise UsageError(f"can't load --model {name}: there is no such folder")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved_as = (config.architectures or ["AutoModel"])[0]
        kind = getattr(transformers, saved_as, transformers.AutoModel)
        return kind.from_pretrained(name, dtype=torch.float32)
    except Exception as error:  # the hub, the file system and safetensors each have their own
        raise UsageError(f"can't load --model {name}: {first_line(error)}") from None


def checkpoint_layers(model: Any) -> None:
    """Version 5.17 has only the older name, and 5.27 warns of it."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def add_adapters(model: Any, rank: int) -> None:
    """On all linears but the head. Each B is as after some training: at zero, A has no gradient."""
    try:
        import peft
    except ImportError:
        raise UsageError("--lora needs PEFT: pip install peft") from None
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    peft.get_peft_model(model, config)  # which changes it in place
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)


def make_inputs(
    model: Any, name: str, text: list[str], size: int, max_length: int
) -> dict[str, Tensor]:
    """Each sentence is its own target. Images and sounds are noise."""
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        inputs = _tokenized(name, list(islice(cycle(text), size)), max_length)
        targets, real = inputs["input_ids"], inputs["attention_mask"]
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {kind: torch.randn(size, config.num_mel_bins, 2 * config.max_source_positions)}
        targets = torch.randint(config.vocab_size, (size, min(DECODED_TOKENS, max_length)))
        real = torch.ones_like(targets)
    elif kind == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        return {kind: torch.randn(size, config.num_channels, *[config.image_size] * 2)}
    else:
        raise UsageError(
            f"{name} takes {kind}, which this command can't make up: "
            "call fastattn.compare(model, kwargs=inputs) in Python"
        )
    if model.get_output_embeddings() is not None:
        inputs["labels"] = targets.masked_fill(real == 0, -100)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = targets
    return inputs


def prompts(model: Any, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those inputs as `generate` takes them. A decoder's padding moves to the left."""
    if not model.can_generate():
        raise UsageError(f"{name} is a {type(model).__name__}, which doesn't generate")
    inputs = {key: each for key, each in inputs.items() if key != "labels"}
    if model.config.is_encoder_decoder or "attention_mask" not in inputs:
        return inputs
    order = inputs["attention_mask"].argsort(stable=True)
    return {key: each.gather(1, order) for key, each in inputs.items()}


class Generating(nn.Module):
    """Gives each step's logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": torch.stack(forced_logits(self.model, inputs, NEW_TOKENS), 1)}


def _tokenized(name: str, sentences: list[str], max_length: int) -> dict[str, Tensor]:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        options = {"padding": True, "truncation": True, "max_length": max_length}
        encoded = tokenizer(sentences, **options, return_attention_mask=True, return_tensors="pt")
    except Exception as error:
        raise UsageError(f"can't use the tokenizer of {name}: {first_line(error)}") from None
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}
