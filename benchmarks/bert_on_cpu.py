"""BERT-base's training on a CPU, stock beside `convert(model, unpad=True)`, on real sentences.

    python -m benchmarks.bert_on_cpu TEXT [--steps N]

Both take the same random batches of 32 lines, in turns, on one thread. The clock is its CPU
time. It downloads the model.
"""

import argparse
import copy
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch

import fastattn
from fastattn.bench import timing
from fastattn.cli import sentences
from fastattn.cli.terminal import UsageError, positive

MODEL, BATCH = "google-bert/bert-base-uncased", 32


def trainer(model: Any) -> Callable[[dict], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def step(batch: dict) -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="one sentence a line")
    parser.add_argument("--steps", type=positive, default=12, help="timed, after one that is not")
    options = parser.parse_args()
    try:
        lines = sentences.read(options.text)
    except UsageError as error:
        parser.error(str(error))
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    stock = AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    models = stock, fastattn.convert(copy.deepcopy(stock), unpad=True)
    settings = {"padding": True, "truncation": True, "return_tensors": "pt"}
    batches = [
        {**tokenizer(draw.choices(lines, k=BATCH), **settings), "labels": torch.arange(BATCH) % 2}
        for _ in range(options.steps + 1)
    ]
    times = timing.cpu_seconds([trainer(model) for model in models], batches, rounds=1)
    of_stock, of_ours = (statistics.mean(once for (once,) in each[1:]) for each in times)
    real = torch.cat([batch["attention_mask"].flatten() for batch in batches[1:]])
    print(f"{1 - real.float().mean():.0%} padding. A step with AdamW takes")
    print(f"stock {of_stock:.2f} s, ours {of_ours:.2f} s: {of_stock / of_ours:.2f} times as fast")


if __name__ == "__main__":
    main()
