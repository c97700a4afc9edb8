"""Train a translator on two aligned text files, then translate, score and plot with it.

    python examples/translate.py train train.en train.de model.safetensors --valid val.en val.de
    python examples/translate.py translate model.safetensors news.en > news.de
    python examples/translate.py score model.safetensors test.en test.de
    python examples/translate.py plot model.safetensors "A dog runs." alignment.png
    python examples/translate.py export model.safetensors en-de
    torchrun --nproc-per-node 8 examples/translate.py train train.en train.de model.safetensors

It needs `pip install '.[examples]'`. Line N of one file translates line N of the other. `train`
learns one SentencePiece vocabulary for both languages, and skips the pairs that have a blank or too
long a side. On a GPU from Ampere on, it runs under bfloat16 autocast. Translating keeps blank
lines, reads an unseen character as unknown, and writes UTF-8.

    --model    what it is                                      default recipe
    small      a pre-norm Transformer, 192 wide, 3 + 3 layers  4,000 pieces, 6 epochs, linear decay
    base, big  those of "Attention Is All You Need"            37,000 pieces, 20 epochs, the paper's
    bahdanau   a GRU, 256 wide, with a bidirectional encoder   as small
    luong      two LSTM layers, 256 wide, with input feeding   as small

Only small has been trained to the end, so take the other recipes as starting points. --set changes
a field of the config, as in `--model luong --set alignment=local-p dropout=0.2`.

Run the same `train` command again to resume. --epochs may grow, which stretches a linear decay, and
--token-budget and --graph may come and go. On a CPU, with as many threads and the same one or two
ranks, the result is that of an unbroken run to the bit. While a run trains it holds NAME.lock, and
a second run into the same file stops at once.

Under torchrun it uses DDP. --batch-tokens counts all ranks together, so a checkpoint resumes at any
number of ranks. Only the first rank reads, writes and logs, so machines need no shared disk.

If a batch is over --token-budget, the run stops before that epoch and gives its size. --graph
captures the whole step, with clipping and Adam, and pads batches to lengths of 16, 24, 32, 48 and
so on. A Transformer's budget then defaults to the largest batch's size before that padding.

`export` writes a folder that `from_pretrained` opens, with the vocabulary as `sentencepiece.model`.
The other commands take it in place of a checkpoint, except `train`. Exporting again replaces the
model, unless the folder holds one with another vocabulary.

A bad file or flag, or an output that is unwritable or also an input, stops a command with one line
and exit status 2, and no file is changed.
"""

import argparse
import hashlib
import io
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

import fastattn
from fastattn.cli.text_files import lines_of, read_lines

try:
    from sacrebleu import BLEU
    from translation import checkpoint, corpus, decoding, exported, flags
    from translation.files import claimed, prepare_to_write, write_whole
    from translation.presets import PRESETS, changed
    from translation.ranks import joined, launched
    from translation.runtime import console, is_out_of_memory
    from translation.training import Recipe, Trainer
except ModuleNotFoundError as missing:
    sys.exit(f"translate.py needs {missing.name}: pip install '.[examples]' in the clone")


def train(args: argparse.Namespace) -> None:
    if args.graph and args.device.type != "cuda":
        raise ValueError(f"--graph captures CUDA graphs, so it needs a GPU, not {args.device}")
    if args.graph and launched() > 1:
        raise ValueError("--graph is for one GPU: leave it out under torchrun")
    if args.token_budget and not hasattr(PRESETS[args.model].config, "token_budget"):
        raise ValueError(f"--token-budget is for the Transformers, not --model {args.model}")
    with joined(args.device) as ranks, ExitStack() as held:
        state, recipe, pairs, valid = ranks.first(lambda: prepared(args, held))
        trainer = Trainer(state, recipe, pairs, args.device, ranks, args.token_budget, args.graph)
        with fastattn.explain() as choices:
            fastattn.add_layer_norm(torch.zeros(1, 8, device=args.device), None)
        if ranks.rank == 0:
            where = args.device if ranks.count == 1 else f"{ranks.count} ranks ({args.device.type})"
            console.print(
                f"at step {trainer.step:,} of {trainer.total_steps:,}, on {where} with the "
                f"{choices[0].backend} backend"
            )
        trainer.run(args.checkpoint, valid, args.save_every, args.stop_at)


def prepared(args: argparse.Namespace, held: ExitStack) -> tuple[Any, Recipe, list[Any], list[Any]]:
    """The checkpoint to go on from or a new one, the recipe, and both sets of pairs.

    The checkpoint's lock goes on `held`.
    """
    config, recipe = PRESETS[args.model]
    config, pieces = changed(config, args.set), args.vocab_size or config.vocab_size
    given = {field.name: getattr(args, field.name) for field in fields(Recipe)}
    recipe = replace(recipe, **{name: value for name, value in given.items() if value is not None})
    lines = corpus.read_aligned(args.source, args.target)
    valid_lines = corpus.read_aligned(*args.valid) if args.valid else ([], [])
    prepare_to_write(args.checkpoint, args.source, args.target, *args.valid or ())
    held.enter_context(claimed(args.checkpoint))

    digest = hashlib.sha256(json.dumps(lines).encode()).hexdigest()
    training = {"step": 0, "recipe": asdict(recipe), "vocab_size": pieces, "text": digest}
    torch.manual_seed(recipe.seed)
    if args.checkpoint.exists():
        state = checkpoint.load(args.checkpoint)
        checkpoint.check_training_state(state, args.checkpoint)
        check_resumable(args.checkpoint, state, config, training)
        state.training["recipe"] = training["recipe"]
    else:
        vocabulary = corpus.learn_vocabulary([*lines[0], *lines[1]], pieces)
        kind = next(kind for kind, of in checkpoint.MODELS.values() if isinstance(config, of))
        model = kind(replace(config, vocab_size=len(vocabulary)))
        state = checkpoint.Checkpoint(model, vocabulary, training)

    def encoded(sides: Any, source: Path, target: Path) -> list[Any]:
        if pairs := corpus.encode_pairs(state.vocabulary, *sides, recipe.max_length):
            return pairs
        raise ValueError(
            f"every pair of {source} and {target} is blank or longer than --max-length "
            f"{recipe.max_length}: they must have one sentence a line"
        )

    pairs = encoded(lines, args.source, args.target)
    valid = encoded(valid_lines, *args.valid) if args.valid else []
    console.print(
        f"{len(pairs):,} pairs ({len(lines[0]) - len(pairs):,} blank or too long), "
        f"{len(state.vocabulary):,} pieces, "
        f"{sum(weight.numel() for weight in state.model.parameters()):,} parameters"
    )
    return state, recipe, pairs, valid


def check_resumable(path: Path, state: Any, config: Any, training: dict[str, Any]) -> None:
    """Only the number of epochs may change."""

    def settings(config: Any, training: dict[str, Any]) -> dict[str, Any]:
        pieces = {"vocab_size": training["vocab_size"], "epochs": None}
        return {"model": type(config).__name__} | asdict(config) | training["recipe"] | pieces

    advice = "give the same arguments to resume, or another checkpoint's name to start afresh"
    if state.training["text"] != training["text"]:
        raise ValueError(f"{path} was trained on other text: {advice}")
    saved = settings(state.model.config, state.training)
    for name, value in settings(config, training).items():
        if (was := saved.get(name)) != value:
            raise ValueError(f"{path} was trained with {name} {was}, not {value}: {advice}")


def translate(args: argparse.Namespace) -> None:
    state = loaded(args)
    if args.source != "-":
        source, lines = Path(args.source), read_lines(args.source)
    elif sys.stdin is None:
        raise ValueError("standard input is closed: give a file's name in place of -")
    else:
        source, lines = Path("/dev/stdin"), lines_of(sys.stdin.buffer.read(), "standard input")
    translations = translated(args, state, lines, source)
    if not args.output:
        sys.stdout.buffer.write(as_file(translations))


def score(args: argparse.Namespace) -> None:
    lines, references = corpus.read_aligned(args.source, args.target)
    metric = BLEU()
    translations = translated(args, loaded(args), lines, args.source, args.target)
    print(metric.corpus_score(translations, [references]))
    print(metric.get_signature())


def plot(args: argparse.Namespace) -> None:
    state = loaded(args)
    (source,) = corpus.encode(state.vocabulary, [args.sentence])
    if len(source) == 1:
        raise ValueError("the sentence is blank: give the words to translate")
    prepare_to_write(args.picture, args.checkpoint)
    tokens, _, alignments = decoding.generate(state, [source], need_alignments=True, **search(args))
    labels = (state.vocabulary.id_to_piece(ids) for ids in (source, tokens[0].tolist()))
    figure, picture = fastattn.plot_attention(alignments[0], *labels), io.BytesIO()
    figure.savefig(picture, format=args.picture.suffix[1:], dpi=130)
    write_whole(args.picture, picture.getvalue())
    sys.stdout.buffer.write(as_file([state.vocabulary.decode(tokens[0].tolist())]))


def export(args: argparse.Namespace) -> None:
    exported.save(checkpoint.load(args.checkpoint), args.folder, args.checkpoint)


def translated(args: argparse.Namespace, state: Any, lines: list[str], *inputs: Path) -> list[str]:
    if args.output:
        prepare_to_write(args.output, args.checkpoint, *exported.files(args.checkpoint), *inputs)
    translations = decoding.translate_lines(state, lines, **search(args))
    if args.output:
        write_whole(args.output, as_file(translations))
    return translations


def loaded(args: argparse.Namespace) -> Any:
    state = (exported if args.checkpoint.is_dir() else checkpoint).load(args.checkpoint)
    state.model.to(args.device)
    return state


def search(args: argparse.Namespace) -> dict[str, Any]:
    return {"beams": args.beams, "length_penalty": args.length_penalty}


def as_file(lines: list[str]) -> bytes:
    """UTF-8, whatever the terminal's code page."""
    return "".join(line + "\n" for line in lines).encode()


def make_parser() -> argparse.ArgumentParser:
    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands, count = parser.add_subparsers(required=True), flags.positive(int)

    def command(run: Callable[..., None], summary: str, *files: str) -> Callable[..., Any]:
        sub = commands.add_parser(run.__name__, help=summary, description=summary)
        sub.set_defaults(run=run)
        add = sub.add_argument
        types: dict[str, Any] = {"sentence": flags.sentence, "picture": flags.picture}
        if run is translate:
            types["source"] = str  # a Path would turn ./- into -
        for name in files:
            add(name, type=types.get(name, Path))
        add("--device", type=flags.device, default="cuda" if torch.cuda.is_available() else "cpu")
        add("--backend", choices=["auto", "triton", "reference"], default="auto")
        add("--threads", type=flags.positive(int, 1024), help="CPU threads")
        if run not in (train, export):
            add(
                "--beams",
                type=flags.positive(int, 1024),
                default=4,
                help="1 is greedy (default: 4)",
            )
            penalty = flags.between(float, -10, 10)
            add("--length-penalty", type=penalty, default=0.6, help="more is longer (default: 0.6)")
        if run in (translate, score):
            add("--output", type=Path, metavar="FILE", help="write the translations here")
        return add

    add = command(train, "train a model, or resume it", "source", "target", "checkpoint")
    add("--valid", nargs=2, type=Path, metavar=("SOURCE", "TARGET"), help="scored at each epoch")
    add("--model", choices=PRESETS, default="small", help="also sets the defaults below")
    add("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="in its config")
    add(
        "--vocab-size",
        type=flags.positive(int, 10**7),
        help="the most pieces, for both languages together",
    )
    add("--epochs", type=count)
    add("--batch-tokens", type=count, help="on either side of a batch, with the padding")
    add("--max-length", type=count, help="skip a pair with more tokens on either side")
    add("--lr", type=flags.positive(float, 1e30), help="the peak learning rate")
    add("--warmup", type=count, help="steps to the peak")
    add("--decay", choices=["linear", "sqrt"], help="to zero, or as in the paper")
    add("--seed", type=flags.between(int, -(2**63), 2**64 - 1))
    add("--token-budget", type=count, help="pack each side's real tokens into this many rows")
    add("--graph", action="store_true", help="replay each step as a CUDA graph, on one GPU")
    add("--save-every", type=count, default=1000, metavar="STEPS", help="besides each epoch")
    add("--stop-at", type=count, metavar="STEP", help="save and stop early, to resume later")
    command(translate, "translate a file, or - for standard input", "checkpoint", "source")
    command(score, "print the BLEU of a file's translation", "checkpoint", "source", "target")
    command(plot, "draw one sentence's alignment", "checkpoint", "sentence", "picture")
    command(export, "write a folder that from_pretrained opens", "checkpoint", "folder")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.threads:
        torch.set_num_threads(args.threads)
    try:
        if launched() > 1 and args.run is not train:
            raise ValueError(f"only train runs under torchrun: start {args.run.__name__} by python")
        if args.backend == "triton" and args.device.type == "cpu":
            from fastattn.testing import strict_interpreter

            strict_interpreter.install()
        with fastattn.use_backend(args.backend):
            args.run(args)
    except (OSError, ValueError, ImportError) as error:
        parser.error(str(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        parser.error("out of memory: lower --batch-tokens, --beams or the model's size")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")


if __name__ == "__main__":
    main()
