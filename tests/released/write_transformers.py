"""Pickles converted transformers models, with whichever fastattn is on the path."""

import sys
from pathlib import Path

import torch

import fastattn
from benchmarks.families import batch, build

FAMILIES = "bert", "t5"


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for family in FAMILIES:
        torch.manual_seed(0)
        model = fastattn.convert(build(family, width=8), unpad=True, fused_loss=True)
        inputs = batch(model)
        saved = {"model": model, "inputs": inputs, "loss": model(**inputs).loss.detach()}
        torch.save(saved, folder / f"transformers_{family}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
