"""A checkpoint is one safetensors file: enough to translate with, and to resume from exactly.

Version 1 of the format. A later one gets a new number, and `load` goes on reading this one.

    metadata   format          "fastattn-translate"
               format_version  "1"
               model           "transformer" or "rnn"
               config          JSON: every field of the model's config
               training        JSON: the step, the recipe and a digest of the training text
    tensors    model.NAME            the model's state dict
               vocabulary            the SentencePiece model, as bytes
               optimizer.NAME.SLOT   Adam's step, exp_avg and exp_avg_sq of each parameter
               random.DEVICE         the state of torch's generator on "cpu", and on "cuda"
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from fastattn import models

FORMAT = "fastattn-translate"
FORMAT_VERSION = 1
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
        "config": json.dumps(asdict(model.config)),
        "training": json.dumps(checkpoint.training),
    }
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Checkpoint:
    """The checkpoint, on the CPU. Raises ValueError, naming the file, if it isn't one."""
    path.open("rb").close()  # safetensors' own errors don't all name the file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or isn't a checkpoint ({error})") from None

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
    return Checkpoint(model, vocabulary, training, group("optimizer."), group("random."))


def _check_format(metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} holds tensors, but translate.py didn't write it")
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this translate.py reads version "
            f"{FORMAT_VERSION}: get a newer fastattn"
        )
