"""From lines of text to their translations, line for line."""

from typing import Any

from fastattn.models import Generation
from translation.checkpoint import Checkpoint
from translation.corpus import batches_by_tokens, encode, padded
from translation.runtime import mixed_precision, progress_bar

BATCH_TOKENS = {"cpu": 2000, "cuda": 32000}  # source tokens, counted once for each beam


def generate(state: Checkpoint, sentences: list[list[int]], **options: Any) -> Generation:
    device = state.model.embedding.weight.device
    source = padded(sentences, device)
    with mixed_precision(device):
        return state.model.generate(source, max_length=2 * source.shape[1] + 10, **options)


def translate_lines(state: Checkpoint, lines: list[str], **options: Any) -> list[str]:
    """A blank line stays blank. `options` go to the model's `generate`."""
    encoded = encode(state.vocabulary, lines)
    numbers = [number for number, ids in enumerate(encoded) if len(ids) > 1]
    lengths = [len(encoded[number]) * options.get("beams", 1) for number in numbers]
    tokens = BATCH_TOKENS.get(state.model.embedding.weight.device.type, BATCH_TOKENS["cpu"])
    translations = [""] * len(lines)
    with progress_bar() as bar:
        for batch in bar.track(batches_by_tokens(lengths, tokens), description="translating"):
            found = generate(state, [encoded[numbers[index]] for index in batch], **options)
            for index, ids in zip(batch, found.tokens.tolist(), strict=True):
                translations[numbers[index]] = state.vocabulary.decode(ids)
    return translations
