"""The models that translate.py can train, each with a recipe that suits it."""

import ast
from dataclasses import replace
from typing import Any, NamedTuple

from fastattn.models import Seq2SeqRNNConfig, Seq2SeqTransformerConfig
from translation.checkpoint import saved_config
from translation.training import Recipe


class Preset(NamedTuple):
    config: Any  # its vocab_size is the most pieces to learn
    recipe: Recipe


SHORT = Recipe(
    epochs=6, batch_tokens=1500, max_length=256, lr=2e-3, warmup=300, decay="linear", seed=0
)


def _as_in_the_paper(config: Seq2SeqTransformerConfig) -> Preset:
    peak = (config.d_model * 4000) ** -0.5
    return Preset(
        config, replace(SHORT, epochs=20, batch_tokens=25000, lr=peak, warmup=4000, decay="sqrt")
    )


PRESETS = {
    "small": Preset(
        Seq2SeqTransformerConfig(
            4000, d_model=192, nhead=4, num_encoder_layers=3, num_decoder_layers=3,
            dim_feedforward=512, norm_first=True,
        ),
        SHORT,
    ),
    "base": _as_in_the_paper(Seq2SeqTransformerConfig.base(37000)),
    "big": _as_in_the_paper(Seq2SeqTransformerConfig.big(37000)),
    "bahdanau": Preset(
        Seq2SeqRNNConfig(4000, attention="bahdanau", cell="gru", d_model=256, num_layers=1), SHORT
    ),
    "luong": Preset(Seq2SeqRNNConfig(4000, d_model=256), SHORT),
}  # fmt: skip


def changed(config: Any, assignments: list[str]) -> Any:
    """`config` after each NAME=VALUE."""
    fixed = "vocab_size", "pad_id", "bos_id", "eos_id"  # the vocabulary decides these
    names = [name for name in saved_config(config) if name not in fixed]
    changes = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name not in names:
            raise ValueError(
                f"--set takes NAME=VALUE with a NAME among {', '.join(names)}; got {assignment!r}"
            )
        try:
            changes[name] = ast.literal_eval(text.capitalize())  # true, False, none, 0.1
        except (ValueError, SyntaxError, TypeError):
            changes[name] = text
        if isinstance(changes[name], int) and changes[name] >= 2**31:
            raise ValueError(f"--set: {name} must be below 2**31, got {text}")
    try:
        return replace(config, **changes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--set: {error}") from None
