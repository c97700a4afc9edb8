"""BERT-base's training on a CPU, stock beside `convert(model, unpad=True)`, on real sentences.

    python -m benchmarks.bert_on_cpu TEXT [--steps N]

Both take the same random batches of 32 lines, in turns, on one thread. The clock is the process's
CPU time. It downloads the model.
"""

import argparse
import copy
import random
import time
from typing import Any

import torch

import fastattn
from fastattn.cli import sentences
from fastattn.cli.terminal import UsageError, positive

MODEL, BATCH = "google-bert/bert-base-uncased", 32


def seconds(model: Any, optimizer: torch.optim.Optimizer, batch: dict) -> float:
    start = time.process_time()
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - start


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

    torch.set_num_threads(1)
    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    stock = AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    models = stock, fastattn.convert(copy.deepcopy(stock), unpad=True)
    optimizers = [torch.optim.AdamW(model.parameters(), 2e-5, fused=True) for model in models]
    totals, masks = [0.0, 0.0], []
    for step in range(options.steps + 1):
        chosen = draw.choices(lines, k=BATCH)
        batch = dict(tokenizer(chosen, padding=True, truncation=True, return_tensors="pt"))
        batch["labels"] = torch.arange(BATCH) % 2
        for side in (step % 2, 1 - step % 2):
            totals[side] += seconds(models[side], optimizers[side], batch) * (step > 0)
        masks.append(batch["attention_mask"].flatten())
    of_stock, of_ours = (total / options.steps for total in totals)
    print(f"{1 - torch.cat(masks[1:]).float().mean():.0%} padding. A step with AdamW takes")
    print(f"stock {of_stock:.2f} s, ours {of_ours:.2f} s: {of_stock / of_ours:.2f} times as fast")


if __name__ == "__main__":
    main()
