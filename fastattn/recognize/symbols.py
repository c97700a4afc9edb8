"""Proxies that a layer's code gets in place of values. They record what it does with them."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from fastattn.recognize.graph import Refusal

Terms = dict[tuple[str, ...], int]  # each product of symbols, with its coefficient

_ARITHMETIC = "add sub mul truediv floordiv mod pow divmod and or xor lshift rshift".split()
_OPERATORS = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs", "round"]
_CONVERSIONS = "int float index hash trunc floor ceil format".split()
_COMPARISONS = "eq ne lt le gt ge".split()


class Sizes:
    """The sizes that vary from call to call. Each is a prime here, so that a product shows them."""

    def __init__(self, values: dict[str, int]) -> None:
        self.values = values
        self.special: set[str] = set()  # those for which the code asked whether they are 1

    def __getitem__(self, symbol: str) -> Any:
        return 1 if self.values[symbol] == 1 else Size({(symbol,): 1}, self)

    def of(self, size: int) -> Any:
        symbols = []
        for symbol, prime in self.values.items():
            while symbol != "past" and prime > 1 and size and size % prime == 0:
                symbols.append(symbol)
                size //= prime
        return Size({tuple(sorted(symbols)): size}, self) if symbols else size

    def varies(self, size: int) -> bool:
        return isinstance(self.of(size), Size)


class Size(torch.SymInt):
    """A polynomial in the `Sizes`. Its base class lets it pass wherever torch takes an int."""

    def __init__(self, terms: Terms, sizes: Sizes) -> None:
        self.terms, self.sizes = terms, sizes
        self.value = _at(terms, sizes.values.__getitem__)

    def __repr__(self) -> str:
        products = (" * ".join((*symbols, str(c))) for symbols, c in self.terms.items())
        return f"({' + '.join(each.removesuffix(' * 1') for each in products)})"

    def __add__(self, other: Any) -> Any:
        total = Counter(self.terms)
        total.update(self._terms_of(other))
        return self._from(total)

    def __mul__(self, other: Any) -> Any:
        total: Counter = Counter()
        for left, a in self.terms.items():
            for right, b in self._terms_of(other).items():
                total[tuple(sorted(left + right))] += a * b
        return self._from(total)

    def __floordiv__(self, other: Any) -> Any:
        (divisor, by), *rest = self._terms_of(other).items()
        total: Terms = {}
        for symbols, coefficient in self.terms.items():
            if rest or coefficient % by or Counter(divisor) - Counter(symbols):
                self._escape()
            total[tuple((Counter(symbols) - Counter(divisor)).elements())] = coefficient // by
        return self._from(total)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __sub__(self, other: Any) -> Any:
        return self + -1 * other

    def __rsub__(self, other: Any) -> Any:
        return -1 * self + other

    def __neg__(self) -> Any:
        return -1 * self

    def __bool__(self) -> bool:
        return self != 0

    __radd__, __rmul__ = __add__, __mul__
    __class__ = property(lambda _: int)  # to `isinstance`

    def _compare(self, test: Callable[[int, int], bool], other: Any) -> bool:
        """The answer has to be the same for all sizes from 2 up. Sizes of 1 are read apart."""
        if not isinstance(other, (int, float, Size)):
            return NotImplemented
        difference = self - other
        if not isinstance(difference, Size):
            return test(difference, 0)
        terms, symbols = difference.terms, {s for each in difference.terms for s in each}
        if symbols == {"keys", "length"} and not difference.value:  # see `caches`
            return test(0, 0)
        signs = {math.copysign(1, c) for each, c in terms.items() if each}
        least = _at(terms, lambda symbol: 0 if symbol == "past" else 2)
        if len(signs) > 1 or least * min(signs) < 0 or test(least, 0) != test(int(min(signs)), 0):
            raise Refusal(f"it branches on its input's {' and '.join(sorted(symbols))}")
        self.sizes.special |= symbols
        return test(least, 0)

    def _terms_of(self, other: Any) -> Terms:
        if not isinstance(other, int):
            self._escape()
        return other.terms if isinstance(other, Size) else {(): other}

    def _from(self, terms: Terms) -> Any:
        terms = {symbols: c for symbols, c in terms.items() if c}
        return Size(terms, self.sizes) if any(terms) else terms.get((), 0)

    def _escape(self, *_: Any) -> NoReturn:
        symbols = sorted({symbol for each in self.terms for symbol in each})
        raise Refusal(f"it computes with its input's {' and '.join(symbols)}")


def _at(terms: Terms, value: Callable[[str], int]) -> int:
    return sum(c * math.prod(map(value, symbols)) for symbols, c in terms.items())


def _deferring(name: str) -> Callable[..., Any]:
    """Beside a tensor, a size is an argument of the tensor's operator."""
    method = vars(Size).get(f"__{name}__", Size._escape)
    if name in _COMPARISONS:
        method = lambda self, other: self._compare(getattr(operator, name), other)  # noqa: E731
    return lambda self, *rest: (
        NotImplemented if rest and isinstance(rest[0], torch.Tensor) else method(self, *rest)
    )


for _name in (*_OPERATORS, *_COMPARISONS, "int", "float", "index", "trunc", "floor", "ceil"):
    setattr(Size, f"__{_name}__", _deferring(_name))
Size.__hash__ = None  # type: ignore[assignment]


class Rate(float):
    """An attribute between 0 and 1. If only a dropout gets it, it may change from call to call."""

    name: str
    is_used: bool

    def __new__(cls, value: float, name: str) -> "Rate":
        rate = super().__new__(cls, value)
        rate.name, rate.is_used = name, False
        return rate


def _noting(name: str) -> Callable[..., Any]:
    def method(self: Rate, *rest: Any) -> Any:
        is_idle = name in _COMPARISONS and type(rest[0]) in (int, float) and rest[0] in (0, 1)
        self.is_used |= not is_idle
        return getattr(float, f"__{name}__")(self, *rest)

    return method


for _name in (*_OPERATORS, *_COMPARISONS, *_CONVERSIONS):
    if hasattr(float, f"__{_name}__"):
        setattr(Rate, f"__{_name}__", _noting(_name))


class Touched(Refusal):
    def __init__(self, name: str) -> None:
        super().__init__(f"it reads {name}")
        self.name = name


class Unread:
    """Stands for a value that the code may pass along, and do nothing else with."""

    def __init__(self, name: str) -> None:
        vars(self)["name"] = name

    def touch(self, *_: Any, **__: Any) -> NoReturn:
        raise Touched(vars(self)["name"])

    __getattr__ = __setattr__ = touch
    __class__ = property(touch)


for _name in (*_OPERATORS, *_COMPARISONS, *_CONVERSIONS, "bool", "call", "iter", "len", "getitem"):
    setattr(Unread, f"__{_name}__", Unread.touch)
for _name in ("setitem", "contains"):
    setattr(Unread, f"__{_name}__", Unread.touch)
