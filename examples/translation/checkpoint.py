"""A checkpoint is one safetensors file: enough to translate with, and to resume from exactly.

Version 2 of the format. `load` also reads version 1, which is the same without `sha256`.

    metadata   format          "fastattn-translate"
               format_version  "2"
               sha256          of the rest of the metadata, and of every tensor
               model           "transformer" or "rnn"
               config          JSON: every field of the model's config but token_budget
               training        JSON: the step, the recipe and a digest of the training text
    tensors    model.NAME            the model's state dict
               vocabulary            the SentencePiece model, as bytes
               optimizer.NAME.SLOT   Adam's step, exp_avg and exp_avg_sq of each parameter
               random.DEVICE         the state of torch's generator on "cpu", and on "cuda"
               random.DEVICE.RANK    the same for each rank after the first, under torchrun

It is written after each epoch and every --save-every steps, as a hidden file that is then renamed,
so a process that is killed in a save leaves the one before. Weights that aren't finite are never
saved, and a file that doesn't match its digest is refused.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from fastattn import models
from translation.files import write_whole

FORMAT = "fastattn-translate"
FORMAT_VERSION = 2
MODELS = {
    "transformer": (models.Seq2SeqTransformer, models.Seq2SeqTransformerConfig),
    "rnn": (models.Seq2SeqRNN, models.Seq2SeqRNNConfig),
}


@dataclass
class Checkpoint:
    model: Any
    vocabulary: SentencePieceProcessor
    training: dict[str, Any]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    random: dict[str, Tensor] = field(default_factory=dict)


def saved_config(config: Any) -> dict[str, Any]:
    """A token budget belongs to one run's batches, and not to the model."""
    return {name: value for name, value in asdict(config).items() if name != "token_budget"}


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Whenever the process dies, `path` holds the old checkpoint or the new one, whole."""
    model = checkpoint.model
    groups = {
        "model": model.state_dict(),
        "optimizer": checkpoint.optimizer,
        "random": checkpoint.random,
    }
    # Copies, because cuDNN keeps an RNN's weights in one buffer, and safetensors refuses views.
    tensors = {
        f"{group}.{name}": tensor.to("cpu", copy=True).contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    pieces = bytearray(checkpoint.vocabulary.serialized_model_proto())
    tensors["vocabulary"] = torch.frombuffer(pieces, dtype=torch.uint8)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": next(name for name, (kind, _) in MODELS.items() if type(model) is kind),
        "config": json.dumps(saved_config(model.config)),
        "training": json.dumps(checkpoint.training),
    }
    metadata["sha256"] = _digest(tensors, metadata)
    write_whole(path, safetensors.torch.save(tensors, metadata))


def load(path: Path) -> Checkpoint:
    """The checkpoint, on the CPU. Raises ValueError, naming the file, if it isn't one."""
    path.open("rb").close()  # safetensors' own errors don't all name the file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't a checkpoint ({error})") from None
    if metadata["format_version"] != "1" or "sha256" in metadata:
        if metadata.pop("sha256", None) != _digest(tensors, metadata):
            raise ValueError(f"{path} is damaged: its contents don't match its checksum")

    def group(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    try:
        kind, config = MODELS[metadata["model"]]
        model = kind(config(**json.loads(metadata["config"])))
        model.load_state_dict(group("model."))
        vocabulary = SentencePieceProcessor(model_proto=tensors["vocabulary"].numpy().tobytes())
        training = json.loads(metadata["training"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    check_usable(model, vocabulary, path)
    return Checkpoint(model, vocabulary, training, group("optimizer."), group("random."))


def check_usable(model: Any, vocabulary: SentencePieceProcessor, path: Path) -> None:
    if (pieces := len(vocabulary)) != model.config.vocab_size:
        raise ValueError(
            f"{path} is damaged: its vocabulary has {pieces:,} pieces, but its model has "
            f"{model.config.vocab_size:,}"
        )
    if name := first_not_finite(model.state_dict()):
        raise ValueError(f"{path} is damaged: model.{name} holds NaN or infinity")


def check_training_state(checkpoint: Checkpoint, path: Path) -> None:
    """To translate takes only the model and the vocabulary. To resume takes all the rest."""
    if fault := _training_fault(checkpoint):
        raise ValueError(f"{path} can translate, but training can't resume from it: {fault}")


def first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _training_fault(checkpoint: Checkpoint) -> str | None:
    training = checkpoint.training if isinstance(checkpoint.training, dict) else {}
    for name, kind in {"step": int, "recipe": dict, "vocab_size": int, "text": str}.items():
        if type(training.get(name)) is not kind or (kind is int and training[name] < 0):
            return f"its record of the training has no valid {name}"
    expected = {
        f"{name}.{slot}": (() if slot == "step" else weight.shape, torch.float32)
        for name, weight in checkpoint.model.named_parameters()
        for slot in ("step", "exp_avg", "exp_avg_sq")
    }
    found = {name: (tensor.shape, tensor.dtype) for name, tensor in checkpoint.optimizer.items()}
    for name in expected | found:
        if found.get(name) != expected.get(name):
            return f"optimizer.{name} is missing, or doesn't fit the model"
    if name := first_not_finite(checkpoint.optimizer):
        return f"optimizer.{name} holds NaN or infinity"
    for name in ("cpu", *(name for name in checkpoint.random if name.startswith("cpu."))):
        try:
            torch.Generator().set_state(checkpoint.random[name])
        except (KeyError, TypeError, RuntimeError):
            return f"random.{name} is missing, or isn't a generator's state"
    return None


def _digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layouts = {name: (str(tensor.dtype), *tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layouts], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_format(metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} holds tensors, but translate.py didn't write it")
    if (version := metadata.get("format_version")) not in ("1", str(FORMAT_VERSION)):
        raise ValueError(
            f"{path} has format version {version}, and this translate.py reads up to "
            f"{FORMAT_VERSION}: get a newer fastattn"
        )
