"""A padded batch of real sentences."""

import re
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.cli.terminal import UsageError
from fastattn.cli.text_files import read_lines

PADDING, START, END = range(3)
BUILT_IN = (
    "The ferry leaves at dawn, so we packed our bags the night before.",
    "Nobody answered the door.",
    "A girl in a yellow coat is feeding the ducks beside the old mill.",
    "When the rain finally stopped, the whole village came out to look at the river, which had "
    "never stood so high.",
    "Could you tell me where the nearest bakery is?",
    "Two mechanics are arguing about an engine that neither of them has opened yet.",
    "He translated the letter twice, and the second version said something kinder.",
    "The library closes early on Fridays.",
)


class Batch(NamedTuple):
    """Each sentence is its own translation. Tensors are (sentences, length), of word numbers."""

    source: Tensor  # the words and END, which are also the labels
    target: Tensor  # START and the words
    vocabulary: int

    def first(self, sentences: int, tokens: int) -> "Batch":
        source, target = (t[:sentences, :tokens].contiguous() for t in (self.source, self.target))
        return Batch(source, target, self.vocabulary)


def read(path: str | None) -> list[str]:
    """The file's lines that aren't blank, or the built-in sentences."""
    if path is None:
        return list(BUILT_IN)
    try:
        sentences = [line for line in read_lines(path) if line]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(error) from None
    if not sentences:
        raise UsageError(f"{path} holds no text: it needs one sentence a line")
    return sentences


def spelled_out(sentences: Sequence[str]) -> list[str]:
    """With a token for each letter, which makes them several tiles long."""
    return [" ".join(sentence.replace(" ", "_")) for sentence in sentences]


def make_batch(sentences: list[str], size: int, max_length: int, device: str) -> Batch:
    """The first `size` sentences, repeated if there are fewer, cut to `max_length` tokens."""
    numbers: dict[str, int] = {}
    rows = []
    for sentence in islice(cycle(sentences), size):
        words = re.findall(r"\w+|\S", sentence.lower())[: max_length - 1]
        rows.append([numbers.setdefault(word, END + 1 + len(numbers)) for word in words])
    longest = max(map(len, rows))
    source = [[*row, END] + [PADDING] * (longest - len(row)) for row in rows]
    target = [[START, *row] + [PADDING] * (longest - len(row)) for row in rows]
    # A multiple of 64 keeps the last matmul, which both models share, on cuBLAS's fast kernels.
    vocabulary = (END + len(numbers)) // 64 * 64 + 64
    return Batch(
        torch.tensor(source, device=device), torch.tensor(target, device=device), vocabulary
    )
