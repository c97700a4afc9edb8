"""A model's folder from `save_pretrained`, with its vocabulary beside it: enough to translate with.

It has no optimizer's state, so training can't resume from it.
"""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from fastattn.models.folder import CONFIG, WEIGHTS, model_name
from translation.checkpoint import MODELS, Checkpoint, check_usable
from translation.files import prepare_to_write, write_whole

VOCABULARY = "sentencepiece.model"


def files(folder: Path) -> list[Path]:
    return [folder / name for name in (VOCABULARY, WEIGHTS, CONFIG)]


def save(checkpoint: Checkpoint, folder: Path, origin: Path) -> None:
    """Only a model with the same vocabulary is replaced, so no failure can mismatch the two."""
    pieces, vocabulary = checkpoint.vocabulary.serialized_model_proto(), folder / VOCABULARY
    for path in files(folder):
        prepare_to_write(path, origin)
    taken = [path for path in files(folder) if path.exists()]
    if taken and not (vocabulary.exists() and vocabulary.read_bytes() == pieces):
        raise ValueError(f"{taken[0]} belongs to another model: export to a new folder")
    write_whole(vocabulary, pieces)
    checkpoint.model.save_pretrained(folder)


def load(folder: Path) -> Checkpoint:
    kinds = {kind.__name__: kind for kind, _ in MODELS.values()}
    if (name := str(model_name(folder))) not in kinds:
        raise ValueError(f"{folder / CONFIG} describes a {name}, not a {' or '.join(kinds)}")
    model = kinds[name].from_pretrained(folder)
    try:
        vocabulary = SentencePieceProcessor(model_proto=(folder / VOCABULARY).read_bytes())
    except RuntimeError:
        raise ValueError(f"{folder / VOCABULARY} is damaged, or isn't a vocabulary") from None
    check_usable(model, vocabulary, folder)
    return Checkpoint(model, vocabulary, training={})
