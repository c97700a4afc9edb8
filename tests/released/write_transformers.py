"""Stores converted transformers models, with the release of fastattn that is on PYTHONPATH."""

import sys
from pathlib import Path

import torch

import fastattn
from benchmarks.families import batch, build

TEXT = {"unpad": True, "fused_loss": True}
# By family, the options of `convert`.
FAMILIES = {"bert": TEXT, "t5": TEXT, "bart": TEXT, "vit": {}}
CHANGES = {"bart": {"max_position_embeddings": 8}}
FOLDER_FAMILY = "bart"  # which `save_pretrained` also writes


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        model = fastattn.convert(build(family, width=8, **CHANGES.get(family, {})), **options)
        inputs = batch(model)
        saved = {"model": model, "inputs": inputs, "loss": model(**inputs).loss.detach()}
        torch.save(saved, folder / f"transformers_{family}.pt")
        if family == FOLDER_FAMILY:
            model.save_pretrained(folder / f"transformers_{family}")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
