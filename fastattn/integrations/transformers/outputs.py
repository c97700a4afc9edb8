"""Outputs that lack a field which stock's would have, and keep the others in stock's positions.

transformers numbers only the fields that aren't None. The gaps belong to the class, since
accelerate, DataParallel and pytrees make an output anew from its type and its fields.
This module imports transformers.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from transformers.modeling_outputs import MaskedLMOutput, Seq2SeqLMOutput

LOGITS = {"logits": "fused_loss=True makes none in training. Convert the model without it"}
CACHE = dict.fromkeys(
    ("cache", "past_key_values"),  # its names in transformers 5.27 and 5.17
    "a converted model keeps none in this call. Pass use_cache=True",
)


class _Gaps:
    """A gap is None in a tuple or a slice. To ask for that one position is an error."""

    gaps: ClassVar[dict[str, str]]

    def _positions(self: Any) -> list[str]:
        names = [field.name for field in fields(self)]
        return [name for name in names if name in self.gaps or getattr(self, name) is not None]

    def to_tuple(self) -> tuple:
        return tuple(getattr(self, name) for name in self._positions())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and getattr(self, name := self._positions()[key]) is None:
            raise ValueError(f"outputs[{key}] would be the {name}, but {self.gaps[name]}")
        return super().__getitem__(key)  # type: ignore[misc]


@dataclass
class MaskedLMOutputWithoutLogits(_Gaps, MaskedLMOutput):
    gaps = LOGITS


@dataclass
class Seq2SeqLMOutputWithoutLogits(_Gaps, Seq2SeqLMOutput):
    gaps = LOGITS


@dataclass
class Seq2SeqLMOutputWithoutCache(_Gaps, Seq2SeqLMOutput):
    gaps = CACHE


@dataclass
class Seq2SeqLMOutputWithoutLogitsOrCache(_Gaps, Seq2SeqLMOutput):
    gaps = LOGITS | CACHE
