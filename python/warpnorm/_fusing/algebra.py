"""One form for all the spellings of a formula: a polynomial over atoms.

Products are multiplied out, so `x * (1 + c * x * x)` and `x + c * x**3` are one polynomial, as are
`var(x)` and `mean(x**2) - mean(x)**2`. What cannot be multiplied out, such as a mean, a tanh or the
base of a root, is an atom. No term is ever dropped for being small.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Union

Monomial = frozenset[tuple["Atom", float]]  # Atoms and their powers.
_Term = Union["Polynomial", float]

_ONE: Monomial = frozenset()
_MAX_TERMS = 16  # More than any fused formula has.


class Unsupported(Exception):
    """The expression has no form, so no pattern can match it."""


@dataclass(frozen=True, eq=False)
class Atom:
    function: str  # "tensor", "size", "mean", "base" (of a power), or a curve such as "tanh".
    argument: "Polynomial | None"
    detail: Any = None  # Which tensor or symbolic size, or the dimensions of a mean.


@dataclass
class Algebra:
    """Makes equal atoms identical. Constants are equal within a relative `tolerance`."""

    tolerance: float
    _atoms: list[Atom] = field(default_factory=list)

    def tensor(self, key: object) -> "Polynomial":
        return self.atom("tensor", None, key)

    def atom(
        self, function: str, argument: "Polynomial | None", detail: Any = None
    ) -> "Polynomial":
        wanted = (function, detail, argument)
        atom = next((a for a in self._atoms if (a.function, a.detail, a.argument) == wanted), None)
        if atom is None:
            self._atoms.append(atom := Atom(function, argument, detail))
        return Polynomial(self, {frozenset({(atom, 1)}): 1.0})


@dataclass(eq=False)
class Polynomial:
    algebra: Algebra
    terms: dict[Monomial, float]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Polynomial)
            and self.terms.keys() == other.terms.keys()
            and all(
                math.isclose(factor, other.terms[monomial], rel_tol=self.algebra.tolerance)
                for monomial, factor in self.terms.items()
            )
        )

    @property
    def constant(self) -> float:
        return self.terms.get(_ONE, 0.0)

    def atoms(self, function: str) -> list[Atom]:
        """The atoms of that function, at any depth, outermost first."""
        return [atom for atom in dict.fromkeys(self._walk()) if atom.function == function]

    def curves(self) -> set[str]:
        """The functions that have been applied, at any depth."""
        return {atom.function for atom in self._walk()} - {"tensor", "size", "mean", "base"}

    def _walk(self) -> Iterator[Atom]:
        for atom in dict.fromkeys(atom for monomial in self.terms for atom, _ in monomial):
            yield atom
            if atom.argument is not None:
                yield from atom.argument._walk()

    def _lift(self, other: _Term) -> "Polynomial":
        if isinstance(other, Polynomial):
            return other
        if not isinstance(other, (int, float)) or not math.isfinite(other):
            raise Unsupported
        return self._collect([(_ONE, other)])

    def _collect(self, terms: list[tuple[Monomial, float]]) -> "Polynomial":
        totals: dict[Monomial, float] = {}
        for monomial, factor in terms:
            totals[monomial] = totals.get(monomial, 0.0) + factor
        if len(totals) > _MAX_TERMS:
            raise Unsupported
        return Polynomial(
            self.algebra, {monomial: total for monomial, total in totals.items() if total}
        )

    def __add__(self, other: _Term) -> "Polynomial":
        other = self._lift(other)
        # Code that adds like terms, as in `(x + big) - big`, may be after the rounding.
        if self.terms.keys() & other.terms.keys():
            raise Unsupported
        return self._collect([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: _Term) -> "Polynomial":
        left, right = self.terms.items(), self._lift(other).terms.items()
        if not right:  # Zero times infinity is not zero.
            raise Unsupported
        return self._collect([(_product(m, n), a * b) for m, a in left for n, b in right])

    def __pow__(self, power: _Term) -> "Polynomial":
        if not isinstance(power, (int, float)) or not 0 < abs(power) <= 4:
            raise Unsupported
        if len(self.terms) == 1 and all(a.function == "size" for m in self.terms for a, _ in m):
            ((monomial, factor),) = self.terms.items()
            if factor > 0:
                raised_sizes = frozenset((atom, own * power) for atom, own in monomial)
                return Polynomial(self.algebra, {raised_sizes: factor**power})
        if power % 1 == 0 and len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if monomial and all(atom.function == "base" for atom, _ in monomial):
                raised = (_power_of(atom, own * power) for atom, own in monomial)
                return math.prod(raised, start=self._lift(factor**power))
        if power % 1 == 0 and power > 0:
            return math.prod([self] * int(power - 1), start=self)
        scale = max((abs(factor) for m, factor in self.terms.items() if m), default=1.0)
        (base, *_) = self.algebra.atom("base", self * (1 / scale)).atoms("base")
        return _power_of(base, power) * scale**power

    def mean(self, dims: tuple[int, ...]) -> "Polynomial":
        """Means are linear, and a size or a mean over the same dimensions is a constant to them."""
        terms = []
        for monomial, factor in self.terms.items():
            outside = frozenset(
                (atom, power)
                for atom, power in monomial
                if atom.function == "size" or (atom.function, atom.detail) == ("mean", dims)
            )
            if inside := monomial - outside:
                (mean,) = self.algebra.atom(
                    "mean", Polynomial(self.algebra, {inside: 1.0}), dims
                ).terms
                outside = _product(outside, mean)
            terms.append((outside, factor))
        return self._collect(terms)

    def apply(self, curve: str) -> "Polynomial":
        return self.algebra.atom(curve, self)

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: _Term) -> "Polynomial":
        return self + -other

    def __rsub__(self, other: float) -> "Polynomial":
        return -self + other

    def __truediv__(self, other: _Term) -> "Polynomial":
        return self * other**-1

    def __rtruediv__(self, other: float) -> "Polynomial":
        return self**-1 * other

    __radd__, __rmul__ = __add__, __mul__


def _product(left: Monomial, right: Monomial) -> Monomial:
    powers = dict(left)
    for atom, power in right:
        if powers.get(atom, 0) * power < 0 and atom.function != "size":  # `v / v` is not 1 at 0.
            raise Unsupported
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power)


def _power_of(base: Atom, power: float) -> Polynomial:
    assert base.argument is not None
    if power % 1 == 0 and power > 0:
        return base.argument**power
    return Polynomial(base.argument.algebra, {frozenset({(base, power)}): 1.0})
