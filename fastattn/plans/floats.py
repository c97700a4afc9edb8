"""Floats that stay symbolic in a trace, so that a rate can follow a schedule on one program."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from fastattn.plans.sizes import Facts


def _comparison(compare: Callable[[Any, Any], bool], sign: str) -> Any:
    def method(self: "Float", other: Any) -> Any:
        if not isinstance(other, (int, float, Float)):
            return NotImplemented
        value = other.value if isinstance(other, Float) else float(other)
        source = repr(other) if isinstance(other, Float) else _literal(value)
        holds = compare(self.value, value)
        self.facts.guard(f"{'' if holds else 'not '}{self} {sign} {source}")
        return holds

    return method


def _on_its_value(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(float(self), *map(float, others))


class Float:
    """A float that may differ on the next call. A comparison leaves a guard, and a kernel takes it
    as it comes. Any other use fixes its value."""

    __slots__ = "_source", "facts", "value"

    def __init__(self, facts: Facts, source: str, value: float) -> None:
        self.facts, self._source, self.value = facts, source, value

    def __repr__(self) -> str:
        return self._source

    def source(self, writer: Any) -> str:
        return self._source if self._source.isalnum() else writer.variable("f", self._source)

    def __float__(self) -> float:
        self.facts.guard(f"{self} == {_literal(self.value)}")
        return self.value

    def __bool__(self) -> bool:
        return self != 0

    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __hash__ = _on_its_value(hash)


for _name in "abs neg add radd sub rsub mul rmul truediv rtruediv pow rpow".split():
    setattr(Float, f"__{_name}__", _on_its_value(getattr(float, f"__{_name}__")))
numbers.Real.register(Float)


def as_float(number: Any) -> Any:
    """`float(number)`, which leaves a traced one symbolic."""
    return number if type(number) is Float else float(number)


def formula(source: str) -> Callable[[Any], Any]:
    """A function from an expression in `{0}`. Of a traced float, the plan works it out."""
    function = eval(f"lambda x: {source.format('x')}")

    def apply(number: Any) -> Any:
        if type(number) is Float:
            return Float(number.facts, f"({source.format(number)})", function(number.value))
        return function(float(number))

    return apply


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else repr(math.copysign(1, value)) + "e999"
