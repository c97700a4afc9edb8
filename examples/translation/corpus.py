"""From two aligned text files to padded batches of token ids."""

import io
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import Tensor

from fastattn.cli.text_files import read_lines

PAD, BOS, EOS, UNKNOWN = range(4)  # the first three are the models' defaults

Pair = tuple[list[int], list[int]]


def read_aligned(source: Path, target: Path) -> tuple[list[str], list[str]]:
    """Both files' lines, blank ones included."""
    sources, targets = read_lines(source), read_lines(target)
    # Editors differ on how many newlines end a file.
    for longer, shorter in ((sources, targets), (targets, sources)):
        while len(longer) > len(shorter) and not longer[-1].strip():
            longer.pop()
    if len(sources) != len(targets):
        raise ValueError(
            f"{source} has {len(sources):,} lines but {target} has {len(targets):,}: "
            "line N of one must translate line N of the other"
        )
    if not any(s.strip() and t.strip() for s, t in zip(sources, targets, strict=True)):
        raise ValueError(f"{source} and {target} have no line with text in both")
    return sources, targets


def learn_vocabulary(lines: Sequence[str], size: int) -> SentencePieceProcessor:
    """Byte-pair pieces for both languages: `size` of them, or as many as the text has."""
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=size,
            hard_vocab_limit=False, character_coverage=1.0, pad_id=PAD, bos_id=BOS, eos_id=EOS,
            unk_id=UNKNOWN, num_threads=torch.get_num_threads(), minloglevel=2,
        )  # fmt: skip
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2]
        raise ValueError(f"no vocabulary of {size:,} pieces fits this text: {reason}") from None
    return SentencePieceProcessor(model_proto=model.getvalue())


def encode(vocabulary: SentencePieceProcessor, lines: list[str]) -> list[list[int]]:
    """Each line's ids, ending with EOS."""
    return vocabulary.encode(lines, add_eos=True, num_threads=torch.get_num_threads())


def encode_pairs(
    vocabulary: SentencePieceProcessor, sources: list[str], targets: list[str], longest: int
) -> list[Pair]:
    """The pairs in which neither side is blank or has more than `longest` tokens."""
    pairs = zip(encode(vocabulary, sources), encode(vocabulary, targets), strict=True)
    return [pair for pair in pairs if all(1 < len(side) <= longest for side in pair)]


def batches_by_tokens(
    lengths: Sequence[int], tokens: int, shuffle: random.Random | None = None
) -> list[list[int]]:
    """Indices of sentences of similar length, at most `tokens` a batch with the padding counted.

    Shuffling changes which sentences meet and the batches' order, but never their number.
    """
    order = list(range(len(lengths)))
    if shuffle:
        shuffle.shuffle(order)
    batches: list[list[int]] = []
    for index in sorted(order, key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > tokens:
            batches.append([])
        batches[-1].append(index)
    if shuffle:
        shuffle.shuffle(batches)
    return batches


def padded(
    sentences: Sequence[list[int]], device: torch.device, shape: tuple[int, int] | None = None
) -> Tensor:
    count, width = shape or (len(sentences), max(map(len, sentences)))
    rows = [ids + [PAD] * (width - len(ids)) for ids in sentences]
    rows += [[PAD] * width] * (count - len(rows))
    return torch.tensor(rows, pin_memory=device.type == "cuda").to(device, non_blocking=True)
