"""A converted model's CPU time over the stock model's, in training and in eval.

    python -m benchmarks.on_cpu [--results FILE] [--rounds N] [WORKLOAD ...]

Both run on one thread and take turns, and the clock is its CPU time, so that other work
on the machine weighs on both alike. The exit status is 1 if a ratio is over the limit.
"""

import argparse
import logging
import platform
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import fastattn
from benchmarks.run_file import today, write_json
from fastattn.bench import timing
from fastattn.bench.contenders import holding
from fastattn.bench.problem import padding_mask, spread
from fastattn.testing.machine import Machine, describe

LIMIT = 1.05
UNPADDED = {"half_padding_unpadded"}  # converted with unpad=True
UNPADDED_LIMIT = 1 / 1.5  # in training. In eval, torch's encoder skips padding too

Case = tuple[nn.Module, dict]  # a stock model, and the keywords to call it with


def sentences(batch: int, length: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch-first input and its padding, with lengths from `length` down to half of it."""
    padding = padding_mask(spread(batch, length, length // 2), length, "cpu")
    return torch.randn(batch, length, width), padding


def translation(width: int, heads: int, batch: int, length: int, batch_first: bool) -> Case:
    model = nn.Transformer(width, heads, 2, 2, 4 * width, batch_first=batch_first)
    x, padding = sentences(batch, length, width)
    x = x if batch_first else x.transpose(0, 1).contiguous()
    causal_mask = nn.Transformer.generate_square_subsequent_mask(length)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return model, {"src": x, "tgt": x.clone(), "tgt_mask": causal_mask} | masks


def encoder(width: int, heads: int, batch: int, length: int, causal: bool = False) -> Case:
    options = {"activation": "gelu", "norm_first": True} if causal else {}
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, **options)
    x, padding = sentences(batch, length, width)
    causal_mask = nn.Transformer.generate_square_subsequent_mask(length)
    masks = (
        {"mask": causal_mask, "is_causal": True} if causal else {"src_key_padding_mask": padding}
    )
    return nn.TransformerEncoder(layer, 2), {"src": x} | masks


def half_padding(width: int, heads: int, batch: int, length: int) -> Case:
    """Lengths spread evenly from nearly `length` to nearly nothing."""
    model, inputs = encoder(width, heads, batch, length)
    padding = padding_mask(spread(batch, length - 1, 1), length, "cpu")
    return model, inputs | {"src_key_padding_mask": padding}


class OwnLayer(nn.TransformerEncoderLayer):
    """A user's subclass, whose class `convert` leaves alone."""


def subclassed_encoder(width: int, heads: int, batch: int, length: int) -> Case:
    model, inputs = encoder(width, heads, batch, length)
    for layer in model.layers:
        layer.__class__ = OwnLayer
    return model, inputs


def multihead(width: int, heads: int, batch: int, length: int) -> Case:
    x, padding = sentences(batch, length, width)
    model = nn.MultiheadAttention(width, heads, 0.1, batch_first=True)
    return model, {"query": x, "key": x, "value": x, "key_padding_mask": padding}


WORKLOADS: dict[str, Callable[[], Case]] = {
    "transformer": lambda: translation(256, 4, 4, 32, batch_first=True),
    "transformer_length_first": lambda: translation(256, 4, 4, 32, batch_first=False),
    "encoder": lambda: encoder(512, 8, 4, 32),
    "half_padding_unpadded": lambda: half_padding(512, 8, 8, 64),
    "subclassed_encoder": lambda: subclassed_encoder(512, 8, 4, 32),
    "causal_encoder": lambda: encoder(128, 2, 1, 256, causal=True),
    "multihead_weights": lambda: multihead(256, 4, 4, 64),
    "tiny_transformer": lambda: translation(32, 2, 2, 8, batch_first=True),
    "tiny_encoder": lambda: encoder(32, 2, 2, 8),
}


def steps(model: nn.Module, inputs: dict, calls: int) -> None:
    """Forward and backward in training, and forward under `no_grad` in eval."""
    for _ in range(calls):
        with torch.set_grad_enabled(model.training):
            output = model(**inputs)
        if model.training:
            (output[0] if isinstance(output, tuple) else output).square().mean().backward()
            model.zero_grad()


def compare(name: str, training: bool, rounds: int) -> dict:
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name]()
    converted = fastattn.convert(holding(model.train(training)), unpad=name in UNPADDED or None)
    both = [partial(steps, each, inputs) for each in (model, converted)]
    calls = max(1, round(0.02 / max(min(timing.least_cpu_seconds(both, [1], 2)), 1e-5)))
    (of_stock,), (of_ours,) = timing.cpu_seconds(both, [calls], rounds)
    times = {"stock": of_stock, "converted": of_ours}
    ratios = [ours / stock for stock, ours in zip(*times.values(), strict=True)]
    low, median, high = (round(q, 3) for q in statistics.quantiles(ratios, method="inclusive"))
    row = {"workload": name, "mode": "training" if training else "eval"}
    for who, each in times.items():
        row[f"{who}_ms"] = round(1000 * statistics.median(each) / calls, 3)
    return row | {"ratio": median, "ratio_p25": low, "ratio_p75": high}


def is_over(row: dict) -> bool:
    must_gain = row["workload"] in UNPADDED and row["mode"] == "training"
    return row["ratio"] > (UNPADDED_LIMIT if must_gain else LIMIT)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--results", type=Path, metavar="FILE", help="write the figures as JSON")
    parser.add_argument("--rounds", type=int, default=21, help="turns that each model takes")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(
            f"no workload {', '.join(sorted(unknown))}: choose from {', '.join(WORKLOADS)}"
        )
    if options.rounds < 2:
        parser.error(f"--rounds must be 2 or more, got {options.rounds}")
    warnings.filterwarnings("ignore", ".*nested.tensor")

    print(f"{'':<35}{'stock ms':>10}{'converted':>10}{'ratio':>7}  quartiles")
    line = "{workload:<26}{mode:<9}{stock_ms:>10.2f}{converted_ms:>10.2f}{ratio:>7.2f}"
    rows = []
    for name in options.workloads or WORKLOADS:
        for training in (True, False):
            rows.append(row := compare(name, training, options.rounds))
            quartiles = f"{row['ratio_p25']:.2f} to {row['ratio_p75']:.2f}"
            print(line.format(**row), "", quartiles + "  OVER" * is_over(row), flush=True)
    if options.results is not None:
        machine = describe(Machine("cpu")) | {"cpu": processor(), "date": today()}
        write_json(options.results, {"machine": machine, "rounds": options.rounds, "rows": rows})
    return int(any(map(is_over, rows)))


if __name__ == "__main__":
    logging.getLogger("fastattn").setLevel(logging.ERROR)  # the subclass is skipped on purpose
    sys.exit(main())
