"""Fine-tune t5-small to translate English to German, with transformers' Trainer.

    python examples/finetune_t5.py train.en.gz train.de.gz t5-en-de

One line is fastattn's, and `--stock` leaves it out. The folder opens in transformers alone.
The script also needs accelerate.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from translation import flags
from translation.corpus import read_aligned

import fastattn

PROMPT, LONGEST = "translate English to German: ", 128


def fine_tune(options: Any, sources: list[str], targets: list[str]) -> list[float]:
    """Returns each step's loss."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        options.model, dropout_rate=options.dropout
    )
    if not options.stock:
        fastattn.convert(model, unpad=True, fused_loss=True)  # the one changed line

    pairs = [
        tokenizer(PROMPT + source, text_target=target, truncation=True, max_length=LONGEST)
        for source, target in zip(sources, targets, strict=True)
        if source.strip() and target.strip()
    ]
    on_gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        options.folder, max_steps=options.steps, per_device_train_batch_size=options.batch,
        learning_rate=3e-4, bf16=on_gpu and torch.cuda.is_bf16_supported(False), logging_steps=1,
        save_strategy="no", report_to=[], dataloader_pin_memory=on_gpu,
    )  # fmt: skip
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = transformers.Trainer(model, arguments, collate, pairs, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = flags.Parser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="English, one sentence a line")
    parser.add_argument("target", type=Path, help="German, line by line")
    parser.add_argument("folder", type=Path, help="for the model: a new or an empty one")
    parser.add_argument("--model", default="google-t5/t5-small", help="a T5, by name or folder")
    parser.add_argument("--steps", type=flags.positive(int), default=200)
    parser.add_argument("--batch", type=flags.positive(int), default=32, help="sentences")
    parser.add_argument("--dropout", type=flags.between(float, 0, 1), default=0.1)
    parser.add_argument("--stock", action="store_true", help="train without fastattn")
    options = parser.parse_args(argv)
    try:
        sources, targets = read_aligned(options.source, options.target)
        options.folder.mkdir(parents=True, exist_ok=True)
        if any(options.folder.iterdir()):
            raise ValueError(f"{options.folder} is not empty: name a new folder")
        return fine_tune(options, sources, targets)
    except ImportError as error:
        parser.error(f"{error}: pip install '.[examples,transformers]' accelerate")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
