"""`save_pretrained` and `from_pretrained`. folder.py has the files' format."""

import os
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastattn.backend import is_dtensor
from fastattn.blocks.sharded import original_type
from fastattn.models.config import Seq2SeqConfig
from fastattn.models.folder import CONFIG, WEIGHTS, read, write

Model = TypeVar("Model", bound="Pretrained")


class Pretrained(nn.Module):
    """A model that its config builds, and so one that can save and load itself."""

    config_class: ClassVar[type[Seq2SeqConfig]]
    config: Seq2SeqConfig

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors` in `folder`, and leave its other files alone.

        Whenever the process dies, a folder that held a model opens as that one or as this one.
        Under FSDP every rank calls this, and rank 0 writes.

        Under DDP, save `model.module` on one rank. A subclass may add weights, if its constructor
        takes the config alone. What was set on the modules, such as `requires_grad`, is not saved.

        Raises:
            ValueError: The config wouldn't build these weights, as when an adapter was added.
            FileExistsError: The folder has another program's `config.json`, or a newer format's.
        """
        path = _path(folder)
        # A compiled submodule has one more level in its weights' names.
        weights = {
            name.replace("_orig_mod.", ""): weight
            for name, weight in self.state_dict(keep_vars=True).items()
        }
        if _is_ours(kind := original_type(self)):
            if mismatch := _mismatch(weights, _empty_model(kind, self.config)):
                raise ValueError(f"from_pretrained couldn't load this model: {mismatch}")
        writes = not any(map(is_dtensor, weights.values())) or torch.distributed.get_rank() == 0

        owners: dict[int, str] = {}
        tensors, tied = {}, {}
        for name, weight in weights.items():
            if (owner := owners.setdefault(id(weight), name)) != name:
                tied[name] = owner
                continue
            whole = weight.detach().full_tensor() if is_dtensor(weight) else weight.detach()
            if writes:  # a copy, as cuDNN keeps an RNN's weights in one buffer
                tensors[name] = whole.to("cpu", copy=True).contiguous()
        if writes:
            options = {name: _plain(value) for name, value in asdict(self.config).items()}
            write(path, {"model": _name(kind), **options, "tied_weights": tied}, tensors)

    @classmethod
    def from_pretrained(cls: type[Model], folder: str | os.PathLike[str]) -> Model:
        """The model that `save_pretrained` wrote: on the CPU, in eval mode, in its own dtypes.

        Tied weights come back tied, and no code is run from the folder. A setting that was edited
        in `config.json` applies, if the weights still fit. To open a `model.safetensors` that you
        have changed, delete `weights_sha256` from `config.json`.

        Raises:
            ValueError: A file is damaged, of a newer format, or another kind of model's.
            OSError: The folder or a file is missing or unreadable. Nothing is downloaded.
        """
        path = _path(folder)
        settings, tensors = read(path)
        if (name := settings.pop("model", None)) != _name(cls):
            raise ValueError(f"{path / CONFIG} describes a {name}, not a {_name(cls)}")
        tied = settings.pop("tied_weights", {})
        if not isinstance(tied, dict) or not all(str(each) in tensors for each in tied.values()):
            raise ValueError(f"{path / CONFIG} has tied_weights that {WEIGHTS} lacks: {tied}")
        if unknown := sorted(settings.keys() - {field.name for field in fields(cls.config_class)}):
            raise ValueError(
                f"{path / CONFIG} has settings that this fastattn doesn't know: "
                f"{', '.join(unknown)}. Check their spelling, or upgrade fastattn"
            )
        try:
            model = _empty_model(cls, cls.config_class(**settings))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path / CONFIG} is invalid: {error}") from None

        # Names that are assigned one Parameter share it.
        parameters = dict(model.named_parameters(remove_duplicate=False))
        weights: dict[str, Tensor] = {
            name: nn.Parameter(tensor, False) if name in parameters else tensor
            for name, tensor in tensors.items()
        }
        weights |= {name: weights[owner] for name, owner in tied.items()}
        if mismatch := _mismatch(weights, model):
            raise ValueError(f"{path / WEIGHTS} doesn't fit {path / CONFIG}: {mismatch}")
        model.load_state_dict(weights, assign=True)
        return model.eval()


def _path(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder must be a str or a path, got {type(folder).__name__}")
    return Path(folder)


def _name(kind: type[Pretrained]) -> str:
    """A subclass shares its parent's folders, unless it has a `config_class` of its own."""
    return kind.config_class.__name__.removesuffix("Config")


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fastattn.")


def _empty_model(kind: type[Model], config: Seq2SeqConfig) -> Model:
    """On the meta device it takes no memory and draws no random number. A subclass is built for
    real, since it may make tensors that no state dict holds."""
    with torch.device("meta") if _is_ours(kind) else nullcontext():
        return kind(config)


def _mismatch(weights: dict[str, Any], model: nn.Module) -> str | None:
    """Why `model` can't take these weights, if it can't."""
    places = model.state_dict()
    for name, weight in weights.items():
        if (place := places.get(name)) is None:
            return f"the config has no place for {name}"
        if weight.shape != place.shape:
            found, expected = tuple(weight.shape), tuple(place.shape)
            return f"{name} has shape {found}, but the config gives it {expected}"
        if weight.is_floating_point() != place.is_floating_point():
            return f"{name} is {weight.dtype}"
        if weight.is_meta:
            return f"{name} is on the meta device, so it has no values"
    return next((f"{name} is missing" for name in places if name not in weights), None)
