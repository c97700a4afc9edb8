"""Teach a Luong model to read numbers, ordinals and dates aloud, on a CPU and with no data.

    python examples/normalize_text.py --picture alignment.png

It makes up its examples as it goes, reads characters and writes words. A tenth of all possible
inputs never appears in training, and it is scored on those.

--test scores it, ignoring case, on the English test cases of NVIDIA's NeMo-text-processing
(Apache-2.0). They include forms that the generator never makes, such as decades and whole
sentences. Its formats were chosen with those files in view, so they aren't a blind test.
"""

import argparse
import calendar
import os
import random
import string
import zlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fastattn
from fastattn.cli.text_files import read_lines
from fastattn.models import Seq2SeqRNN, Seq2SeqRNNConfig, WarmupLR

Example = tuple[str, str]  # written, spoken

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
SCALES = {10**6: "million", 1000: "thousand", 100: "hundred"}
MONTHS = (
    "january february march april may june july august september october november december"
).split()
IRREGULAR = {
    "one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth",
    "nine": "ninth", "twelve": "twelfth",
}  # fmt: skip


def cardinal(number: int) -> str:
    for scale, name in SCALES.items():
        if number >= scale:
            count, rest = divmod(number, scale)
            return f"{cardinal(count)} {name}" + (f" {cardinal(rest)}" if rest else "")
    if number < 20:
        return SMALL[number]
    return TENS[number // 10 - 2] + (f" {SMALL[number % 10]}" if number % 10 else "")


def ordinal(number: int) -> str:
    *words, last = cardinal(number).split()
    regular = last[:-1] + "ieth" if last.endswith("y") else last + "th"
    return " ".join([*words, IRREGULAR.get(last, regular)])


def suffix(number: int) -> str:
    return ordinal(number)[-2:]


def year(number: int) -> str:
    century, rest = divmod(number, 100)
    if century % 10 == 0 and rest < 10:
        return cardinal(number)
    return f"{cardinal(century)} " + (
        "hundred" if rest == 0 else "oh " * (rest < 10) + cardinal(rest)
    )


def make_integer(rng: random.Random, longest: int) -> int:
    """Every length is as likely, and zeros, which are silent, are more common than by chance."""
    digits = rng.choices("000" + string.digits, k=rng.randrange(longest))
    return int("".join([rng.choice(string.digits), *digits]))


def make_cardinal(rng: random.Random) -> Example:
    number = make_integer(rng, 9)
    written = f"{number:,}" if number >= 10000 or rng.random() < 0.5 else str(number)
    if number and rng.random() < 0.1:
        return f"-{written}", f"minus {cardinal(number)}"
    return written, year(number) if written.isdigit() and 1000 <= number < 2100 else cardinal(
        number
    )


def make_ordinal(rng: random.Random) -> Example:
    number = make_integer(rng, 7)
    written = f"{number:,}" if number >= 10000 or rng.random() < 0.5 else str(number)
    return written + suffix(number), ordinal(number)


def make_date(rng: random.Random) -> Example:
    y, m = rng.randrange(rng.choice([1000, 1900]), 2100), rng.randint(1, 12)
    d, month = rng.randint(1, calendar.monthrange(y, m)[1]), MONTHS[m - 1]
    name = rng.choice([month, month, month[:3], month[:3] + "."])
    day = rng.choice([f"{d}", f"{d}{suffix(d)}"])
    american, british = f"{month} {ordinal(d)}", f"the {ordinal(d)} of {month}"
    return rng.choice([
        (f"{name} {day}{rng.choice([',', ''])} {y}", f"{american} {year(y)}"),
        (f"{day} {name} {y}", f"{british} {year(y)}"),
        (f"{y}-{m:02}-{d:02}", f"{american} {year(y)}"),
        (f"{m:02}/{d:02}/{y}", f"{american} {year(y)}"),
        (f"{name} {day}", american),
        (f"{day} {name}", british),
        (f"{name} {y}", f"{month} {year(y)}"),
        (f"{y}", year(y)),
    ])  # fmt: skip


MAKERS = {"cardinals": make_cardinal, "ordinals": make_ordinal, "dates": make_date}
NUMBERS = [*range(20), *range(20, 100, 10), *SCALES]
WORDS = {word for n in NUMBERS for word in f"{cardinal(n)} {ordinal(n)}".split()}
TOKENS = [
    "<pad>", "<s>", "</s>", "<unknown>", *string.digits, *string.ascii_lowercase, *" ,.-/",
    *sorted(WORDS), *MONTHS, "minus", "oh", "the", "of",
]  # fmt: skip
IDS = {token: index for index, token in enumerate(TOKENS)}


def is_held_out(written: str) -> bool:
    return zlib.crc32(written.encode()) % 10 == 0


def training_examples(rng: random.Random) -> Iterator[Example]:
    while True:
        example = rng.choice(list(MAKERS.values()))(rng)
        if not is_held_out(example[0]):
            yield example


def unseen_examples(kind: str, count: int, rng: random.Random) -> list[Example]:
    """`count` different held-out examples."""
    found: dict[str, str] = {}
    while len(found) < count:
        written, spoken = MAKERS[kind](rng)
        if is_held_out(written):
            found[written] = spoken
    return list(found.items())


def encode(sentences: Sequence[Sequence[str]]) -> Tensor:
    """A string's tokens are its characters."""
    rows = [[IDS.get(token, IDS["<unknown>"]) for token in [*row, "</s>"]] for row in sentences]
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def decode(ids: Tensor) -> list[str]:
    return [TOKENS[index] for index in ids.tolist() if TOKENS[index] not in ("<pad>", "</s>")]


def train(steps: int, seed: int) -> Seq2SeqRNN:
    torch.manual_seed(seed)
    # No example comes often enough to be memorised, so nothing needs regularising.
    config = Seq2SeqRNNConfig(
        len(TOKENS), d_model=128, num_layers=1, bidirectional=True, input_feeding=False,
        dropout=0.0, label_smoothing=0.0,
    )  # fmt: skip
    model, examples = Seq2SeqRNN(config), training_examples(random.Random(seed))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, betas=(0.9, 0.98), fused=True)
    schedule = WarmupLR(optimizer, min(100, steps), total_steps=steps)
    for _ in track(range(steps), "training", transient=True):
        written, spoken = zip(*islice(examples, 48), strict=True)
        model.loss(encode(written), encode([words.split() for words in spoken])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def count_right(model: Seq2SeqRNN, examples: Sequence[Example]) -> int:
    inputs = [written.lower() for written, _ in examples]
    batches = (encode(inputs[start : start + 500]) for start in range(0, len(inputs), 500))
    tokens = [row for batch in batches for row in model.generate(batch).tokens]
    pairs = zip(tokens, examples, strict=True)
    return sum(decode(ids) == spoken.lower().split() for ids, (_, spoken) in pairs)


def draw(model: Seq2SeqRNN, written: str, path: Path) -> None:
    tokens, _, alignments = model.generate(encode([written.lower()]), need_alignments=True)
    words = [TOKENS[index] for index in tokens[0].tolist()]
    figure = fastattn.plot_attention(alignments[0], [*written, "</s>"], words)
    path.write_bytes(rendered(figure, path))  # only now is an earlier picture lost


def rendered(figure, path: Path) -> bytes:
    figure.savefig(picture := BytesIO(), format=path.suffix[1:], dpi=130)
    return picture.getvalue()


def check_picture(path: Path) -> None:
    """Before training, so that a bad path or a missing matplotlib wastes none."""
    try:
        rendered(fastattn.plot_attention([[1.0]], [""], [""]), path)
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"--picture {path}: {error}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--picture {path} is a folder, or can't be written")


def read_examples(path: Path) -> list[Example]:
    examples = []
    for number, line in enumerate(read_lines(path), 1):
        written, tilde, spoken = line.partition("~")
        if tilde and written.strip() and spoken.strip():
            examples.append((written.strip(), spoken))
        elif line.strip():
            raise ValueError(f"{path}, line {number}: expected written~spoken, got {line!r}")
    if not examples:
        raise ValueError(f"{path} has no written~spoken line")
    return examples


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=2500, help="batches to train on (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--picture", type=Path, default=Path("alignment.png"), help="default: %(default)s")
    add("--draw", default="July 25, 1984", metavar="TEXT", help="the input in the picture")
    add("--test", nargs="+", type=Path, default=[], metavar="FILE", help="written~spoken lines")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be 1 or more, got {args.steps}")
    if not 0 <= args.seed < 2**64:
        parser.error(f"--seed must be from 0 to 2**64 - 1, got {args.seed}")
    try:
        files = {str(path): read_examples(path) for path in args.test}
        check_picture(args.picture)
    except (OSError, ValueError, ImportError) as error:
        parser.error(str(error))

    model = train(args.steps, args.seed)
    rng = random.Random(args.seed)
    unseen = {f"unseen {kind}": unseen_examples(kind, 500, rng) for kind in MAKERS}
    for name, examples in (unseen | files).items():
        right = count_right(model, examples)
        print(f"{name}: {right} of {len(examples)} exactly right ({right / len(examples):.1%})")
    draw(model, args.draw, args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
