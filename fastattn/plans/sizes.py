"""Sizes that stay symbolic in a trace. Arithmetic is recorded, and a comparison leaves a guard."""

import numbers
from collections import defaultdict
from math import isinf, prod
from typing import Any

# A polynomial: each product of atoms, with its coefficient. An atom is the name of a symbol, or the
# source of a quotient or a remainder.
Terms = dict[tuple[str, ...], int]


class Facts:
    """What a trace has assumed about its symbols."""

    def __init__(self) -> None:
        self.symbols: list[str] = []
        self.least: dict[str, int] = {}  # each atom's lower bound, if it has one
        self.known: dict[str, Terms] = {}  # the symbols that were found equal to something else
        self._guards: dict[str, None] = {}

    def new_name(self) -> str:
        self.symbols.append(f"n{len(self.symbols)}")
        return self.symbols[-1]

    def symbol(self, value: int) -> tuple[str, Any]:
        """Its name and its size. Layouts depend on whether a size is 0 or 1, so those are fixed."""
        name = self.new_name()
        if value < 2:
            self.known[name] = {(): value}
            return name, value
        self.least[name] = 2
        return name, Size(self, {(name,): 1}, value)

    def guard(self, source: str) -> None:
        self._guards[source] = None

    def guards(self) -> list[str]:
        result = []
        for name in self.symbols:
            equal = self.simplified(self.known[name]) if name in self.known else None
            if equal is not None:
                result.append(f"{name} == {source_of(equal)}")
            if name in self.least and (equal is None or (self.bound(equal) or 0) < 2):
                result.append(f"{name} >= 2")
        return result + list(self._guards)

    def simplified(self, terms: Terms) -> Terms:
        result: Terms = {}
        for atoms, coefficient in terms.items():
            term: Terms = {(): coefficient}
            for atom in atoms:
                known = self.known.get(atom)
                term = _multiply(term, {(atom,): 1} if known is None else self.simplified(known))
            result = _add(result, term)
        return result

    def bound(self, terms: Terms) -> int | None:
        """The least that the polynomial can be, if that is evident."""
        if any(c < 0 or a not in self.least for atoms, c in terms.items() for a in atoms):
            return None
        return sum(c * prod(self.least[atom] for atom in atoms) for atoms, c in terms.items())

    def equate(self, terms: Terms) -> None:
        """Assume that the polynomial is zero. Where it can, that does away with a symbol."""
        for name in reversed(self.symbols):
            rest = {atoms: c for atoms, c in terms.items() if atoms != (name,)}
            if terms.get((name,)) in (1, -1) and not any(name in atoms for atoms in rest):
                self.known[name] = _multiply(rest, {(): -terms[name,]})
                return
        self.guard(f"{source_of(terms)} == 0")


class Size:
    """An integer that may differ on the next call. It can't be hashed, so it enters no cache."""

    __slots__ = "_terms", "facts", "value"
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, facts: Facts, terms: Terms, value: int) -> None:
        self.facts, self._terms, self.value = facts, terms, value

    @property
    def terms(self) -> Terms:
        return self.facts.simplified(self._terms)

    def __repr__(self) -> str:
        return source_of(self.terms)

    def _new(self, terms: Terms, value: int) -> Any:
        return Size(self.facts, terms, value) if any(terms) else value

    def __add__(self, other: Any) -> Any:
        return self._new(_add(self.terms, _terms_of(other)), self.value + value_of(other))

    def __mul__(self, other: Any) -> Any:
        return self._new(_multiply(self.terms, _terms_of(other)), self.value * value_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self._divide(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divide(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return self._divide(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return self._divide(other, self)[1]

    def _divide(self, top: Any, bottom: Any) -> tuple[Any, Any]:
        """The quotient and the remainder. The terms that divide evenly leave no atom."""
        facts, divisor = self.facts, _terms_of(bottom)
        quotient, remainder = divmod(value_of(top), value_of(bottom))
        even, rest = _divide_terms(_terms_of(top), divisor)
        if not rest or not (any(rest) or any(divisor)):
            extra = rest.get((), 0) // divisor.get((), 1)
            return self._new(_add(even, {(): extra}), quotient), remainder
        left, right = f"({source_of(rest)})", f"({source_of(divisor)})"
        whole, part = f"({left} // {right})", f"({left} % {right})"
        if (facts.bound(divisor) or 0) > 0:
            facts.least[part] = 0
            if (least := facts.bound(rest)) is not None and least >= 0:
                facts.least[whole] = 0 if any(divisor) else least // divisor[()]
        return Size(facts, _add(even, {(whole,): 1}), quotient), Size(
            facts, {(part,): 1}, remainder
        )

    def _is_evident(self, terms: Terms) -> bool:
        """Whether the polynomial is always above zero, or always below."""
        return any((self.facts.bound(_multiply(terms, {(): sign})) or 0) > 0 for sign in (1, -1))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (int, Size)):
            return int(self) == other
        difference, equal = _terms_of(self - other), self.value == value_of(other)
        if any(difference) and equal:
            self.facts.equate(difference)
        elif any(difference) and not self._is_evident(difference):
            self.facts.guard(f"{source_of(difference)} != 0")
        return equal

    def __gt__(self, other: Any) -> bool:
        greater = self.value > value_of(other)
        if type(other) is float and isinf(other):  # as in a check that a number is finite
            return greater
        margin = _terms_of(self - other if greater else other - self + 1)
        if any(margin) and not self._is_evident(margin):
            self.facts.guard(f"{self} {'>' if greater else '<='} {other}")
        return greater

    def __ge__(self, other: Any) -> bool:
        return self > other - 1

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Any use as a plain integer fixes the size."""
        self.__eq__(self.value)
        return self.value


numbers.Integral.register(Size)


def value_of(size: Any) -> Any:
    """Its value in the call being traced. This leaves no guard, so decide nothing by it."""
    return size.value if type(size) is Size else size


def source_of(terms: Terms) -> str:
    products = (
        "*".join(atoms if coefficient == 1 and atoms else (str(coefficient), *atoms))
        for atoms, coefficient in sorted(terms.items(), reverse=True)
    )
    return " + ".join(products).replace("+ -", "- ") or "0"


def _terms_of(size: Any) -> Terms:
    if type(size) is Size:
        return size.terms
    if not isinstance(size, int):
        raise TypeError(f"a traced size takes only integer arithmetic, not {type(size).__name__}")
    return {(): int(size)} if size else {}


def _add(left: Terms, right: Terms) -> Terms:
    return {atoms: c for atoms in left | right if (c := left.get(atoms, 0) + right.get(atoms, 0))}


def _multiply(left: Terms, right: Terms) -> Terms:
    result: Terms = defaultdict(int)
    for atoms, coefficient in left.items():
        for others, factor in right.items():
            result[tuple(sorted(atoms + others))] += coefficient * factor
    return {atoms: coefficient for atoms, coefficient in result.items() if coefficient}


def _divide_terms(top: Terms, bottom: Terms) -> tuple[Terms, Terms]:
    """The quotients of the terms that `bottom` divides evenly, and the other terms."""
    if len(bottom) != 1:
        return ({(): 1}, {}) if top == bottom else ({}, top)
    ((factors, divisor),) = bottom.items()
    even: Terms = {}
    rest: Terms = {}
    for atoms, coefficient in top.items():
        left = list(atoms)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if coefficient % divisor == 0 and len(left) + len(factors) == len(atoms):
            even[tuple(left)] = coefficient // divisor
        else:
            rest[atoms] = coefficient
    return even, rest
