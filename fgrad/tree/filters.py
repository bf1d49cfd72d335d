"""Filters: values that say which leaves of a tree are meant."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any, TypeAlias

import torch

from fgrad.tree import globs
from fgrad.tree.core import ancestors, describe
from fgrad.tree.display import Shown, Table, counted, quoted, suggest

FilterLike: TypeAlias = (
    "Filter | str | torch.Tensor | torch.nn.Module | type[torch.nn.Module] | Callable[[str, Any], object]"
    " | Sequence[FilterLike] | Set[FilterLike]"
)
Lookup: TypeAlias = Callable[[object], Iterable[str] | None]

_NO_ALIASES: Mapping[str, str] = MappingProxyType({})


class SelectionError(ValueError):
    """Raised when a filter, or some part of one, matches nothing.

    >>> try:
    ...     fgrad.tree.partition({"head.bias": torch.zeros(2)}, "bias")
    ... except fgrad.tree.SelectionError as error:
    ...     print(error)
    "bias" matches nothing in this tree. Did you mean "**.bias" (1 tensor)?
    """


class Scope:
    """The leaves that a filter is applied to. Matches are positions, since two leaves can share a path."""

    def __init__(
        self,
        leaves: Iterable[tuple[str, Any]],
        aliases: Mapping[str, str] = _NO_ALIASES,
        lookup: Lookup | None = None,
        where: str = "this tree",
    ) -> None:
        pairs = list(leaves)
        self.leaves = [leaf for _, leaf in pairs]
        self.names = [(name, position) for position, (name, _) in enumerate(pairs)]
        positions = dict(self.names)
        self.names += [(alias, positions[name]) for alias, name in aliases.items() if name in positions]
        self.lookup = lookup
        self.where = where

    def named(self, test: Callable[[str], object]) -> set[int]:
        return {position for name, position in self.names if test(name)}

    def matching(self, spec: FilterLike) -> set[int]:
        return _as_filter(spec)._match(self)

    def nothing(self, subject: str, advice: str) -> SelectionError:
        return SelectionError(f"{subject} matches nothing in {self.where}.{advice}")

    def contents(self) -> str:
        names = [name for name, _ in self.names[: len(self.leaves)]]
        return f" It holds {quoted(names)}." if names else " It has no leaves."


class Filter:
    """A choice of leaves, as :func:`select` returns it.

    Combine filters with `&` (and), `|` (or), `-` (without) and `~` (not). The other operand may be anything
    that `select` takes.

    >>> fgrad.tree.select("encoder") - "**.bias"
    select("encoder") - select("**.bias")
    """

    def __init__(self) -> None:
        raise TypeError("Make a Filter with fgrad.tree.select(...).")

    def __and__(self, other: FilterLike) -> "Filter":
        return _Combined("&", self, _as_filter(other))

    def __rand__(self, other: FilterLike) -> "Filter":
        return _Combined("&", _as_filter(other), self)

    def __or__(self, other: FilterLike) -> "Filter":
        return _any_of([self, _as_filter(other)])

    def __ror__(self, other: FilterLike) -> "Filter":
        return _any_of([_as_filter(other), self])

    def __sub__(self, other: FilterLike) -> "Filter":
        return _Combined("-", self, _as_filter(other))

    def __rsub__(self, other: FilterLike) -> "Filter":
        return _Combined("-", _as_filter(other), self)

    def __invert__(self) -> "Filter":
        return _Not(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Filter) and type(self) is type(other) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"select({self._argument()})"

    def _key(self) -> Hashable:
        return tuple(vars(self).values())

    def _match(self, scope: Scope) -> set[int]:
        raise NotImplementedError

    def _argument(self) -> str:
        """How this filter reads inside `select(...)`."""
        return repr(self)

    def _operand(self) -> str:
        """How this filter reads beside an operator."""
        return repr(self)


class Selection(Shown, Filter):
    """An ordered set of exact names, as `apply.select` returns it.

    It is itself a filter. On a tree that holds only some of its names, it selects those.

    >>> chosen = fgrad.tree.Selection({"fc.weight": (2, 3), "fc.bias": (2,)})
    >>> list(chosen), "fc.bias" in chosen
    (['fc.weight', 'fc.bias'], True)
    >>> chosen
    Selection of 2 tensors, 8 values
    name       shape   count
    fc.weight  (2, 3)  6
    fc.bias    (2,)    2

    Args:
        shapes: A dict from each name to the shape of its tensor.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if not isinstance(shapes, Mapping):
            raise TypeError(
                f"Selection takes a dict of name to shape, but got {describe(shapes)}. "
                "To make a filter from names, use fgrad.tree.select."
            )
        self._shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def _table(self) -> Table:
        total = sum(map(math.prod, self._shapes.values()))
        title = f"Selection of {counted(len(self), 'tensor')}, {counted(total, 'value')}"
        rows = [(name, str(shape), f"{math.prod(shape):,}") for name, shape in self._shapes.items()]
        return Table(title, ("name", "shape", "count"), rows)

    def _key(self) -> Hashable:
        return frozenset(self._shapes.items())

    def _match(self, scope: Scope) -> set[int]:
        found = scope.named(self.__contains__)
        if self._shapes and not found:
            raise scope.nothing(self._operand(), f"{scope.contents()} Was it selected from another model?")
        return found

    def _argument(self) -> str:
        return f"Selection({quoted(list(self), limit=2)})"

    _operand = _argument


def select(*specs: FilterLike) -> Filter:
    """Make a filter that can be combined with `&`, `|`, `-` and `~`.

    >>> state = {"body.weight": 1, "body.bias": 2, "head.weight": 3}
    >>> fgrad.tree.partition(state, fgrad.tree.select("**.weight") - "head")[0]
    {'body.weight': 1}

    Args:
        *specs: Paths, patterns, functions of `(name, leaf)`, tensors, other filters, or lists of these.
            Modules and module types work only in `trainable=` and `apply.select`. See
            :doc:`/docs/reference/filters`.

    Returns:
        A :class:`Filter` for the leaves that any of `specs` matches.
    """
    return _any_of([_as_filter(spec) for spec in specs])


def resolve(
    spec: FilterLike,
    leaves: Mapping[str, Any],
    *,
    aliases: Mapping[str, str] = _NO_ALIASES,
    lookup: Lookup | None = None,
    where: str = "this tree",
) -> list[str]:
    """The names in `leaves` that `spec` matches, in their order there.

    `aliases` maps other names to a name in `leaves`. `lookup` gives the names for a module, a module
    type (or a tuple of them) or a tensor, or None to leave a tensor to be found by identity.
    """
    found = Scope(leaves.items(), aliases, lookup, where).matching(spec)
    return [name for position, name in enumerate(leaves) if position in found]


def _is_module_type(spec: object) -> bool:
    return isinstance(spec, type) and issubclass(spec, torch.nn.Module)


def _as_filter(spec: object) -> Filter:
    if isinstance(spec, Filter):
        return spec
    if isinstance(spec, str):
        return _Pattern(spec)
    if _is_module_type(spec) or (isinstance(spec, tuple) and spec and all(map(_is_module_type, spec))):
        return _ModuleType(spec)
    if isinstance(spec, torch.Tensor | torch.nn.Module):
        return _Object(spec)
    if isinstance(spec, list | tuple | Set | Iterator):
        return select(*spec)
    if callable(spec) and not isinstance(spec, type):
        return _Predicate(spec)
    shown = f"the class {spec.__name__}" if isinstance(spec, type) else describe(spec)
    raise TypeError(
        f'Cannot use {shown} as a filter. Use a path such as "head", a glob such as "**.bias", '
        "a predicate on (name, leaf), or a list of those."
    )


def _any_of(filters: Iterable[Filter]) -> Filter:
    parts = [part for one in filters for part in (one.parts if isinstance(one, _AnyOf) else [one])]
    return parts[0] if len(parts) == 1 else _AnyOf(tuple(parts))


class _Pattern(Filter):
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    def _argument(self) -> str:
        return f'"{self.pattern}"'

    def _match(self, scope: Scope) -> set[int]:
        found = self._search(self.pattern, scope)
        if not found:
            raise scope.nothing(self._argument(), self._advice(scope))
        return found

    @staticmethod
    def _search(pattern: str, scope: Scope) -> set[int]:
        return scope.named(lambda name: globs.matches(pattern, name))

    def _advice(self, scope: Scope) -> str:
        anywhere = "**." + self.pattern.removeprefix("*.")
        if found := self._search(anywhere, scope):
            return f' Did you mean "{anywhere}" ({counted(len(found), "tensor")})?'
        paths = {path for name, _ in scope.names for path in ancestors(name)}
        segments = {segment for name, _ in scope.names for segment in name.split(".")}
        # The pattern with one segment respelt, which keeps its wildcards.
        own = self.pattern.split(".")
        respelt = {
            ".".join([*own[:i], segment, *own[i + 1 :]])
            for i, wrong in enumerate(own)
            if "*" not in wrong and wrong not in segments
            for segment in segments
            if suggest(wrong, [segment])
        }
        working = {pattern for pattern in respelt if self._search(pattern, scope)}
        deeper = {f"**.{pattern}" for pattern in respelt if self._search(f"**.{pattern}", scope)}
        return (
            suggest(self.pattern, working)
            or suggest(anywhere, deeper)
            or suggest(self.pattern, paths)
            or scope.contents()
        )


class _Predicate(Filter):
    def __init__(self, test: Callable[[str, Any], object]) -> None:
        self.test = test

    def _key(self) -> Hashable:
        return self.test if isinstance(self.test, Hashable) else id(self.test)

    def _argument(self) -> str:
        return getattr(self.test, "__name__", repr(self.test))

    def _match(self, scope: Scope) -> set[int]:
        found = set()
        for name, position in scope.names:
            try:
                if self.test(name, scope.leaves[position]):
                    found.add(position)
            except Exception as error:
                error.add_note(f'A filter\'s predicate is called as f(name, leaf); here name was "{name}".')
                raise
        if not found:
            raise scope.nothing(f"The predicate {self._argument()}", scope.contents())
        return found


def _looked_up(target: object, shown: str, scope: Scope) -> set[int]:
    if scope.lookup is None:
        raise SelectionError(
            f"{shown} cannot be found in {scope.where}, which holds tensors and knows no modules. "
            "Resolve it to names first, with apply.select(...)."
        )
    return scope.named(set(scope.lookup(target) or ()).__contains__)


class _ModuleType(Filter):
    def __init__(self, types: Any) -> None:
        self.types = types

    def _key(self) -> Hashable:
        return self.types if isinstance(self.types, tuple) else (self.types,)

    def _argument(self) -> str:
        if isinstance(self.types, tuple):
            return f"({', '.join(cls.__name__ for cls in self.types)})"
        return str(self.types.__name__)

    def _match(self, scope: Scope) -> set[int]:
        shown = f"The module type {self._argument()}"
        found = _looked_up(self.types, shown, scope)
        if not found:
            raise scope.nothing(shown, " No module of that type holds a tensor that can be selected.")
        return found


class _Object(Filter):
    def __init__(self, target: torch.Tensor | torch.nn.Module) -> None:
        self.target = target

    def _key(self) -> Hashable:
        return id(self.target)

    def _argument(self) -> str:
        if isinstance(self.target, torch.Tensor) and not torch.nn.parameter.is_lazy(self.target):
            return f"<tensor of shape {tuple(self.target.shape)}>"
        return f"<{type(self.target).__name__}>"

    def _match(self, scope: Scope) -> set[int]:
        if isinstance(self.target, torch.nn.Module):
            shown = f"The module {self._argument()}"
            found = _looked_up(self.target, shown, scope)
            advice = " It belongs to another model, or holds no tensor that can be selected."
        else:
            shown = f"The {self._argument()}"
            names = scope.lookup(self.target) if scope.lookup else None
            if names is None:
                found = {position for position, leaf in enumerate(scope.leaves) if leaf is self.target}
            else:
                found = scope.named(set(names).__contains__)
            advice = " Tensors match by identity, and this one is a copy or belongs to another model."
            if scope.lookup is None:
                advice += " For a model's own Parameter, use apply.select(...)."
        if not found:
            raise scope.nothing(shown, advice)
        return found


class _AnyOf(Filter):
    def __init__(self, parts: tuple[Filter, ...]) -> None:
        self.parts = parts

    def _key(self) -> Hashable:
        return frozenset(self.parts)

    def _argument(self) -> str:
        return ", ".join(part._argument() for part in self.parts)

    def _match(self, scope: Scope) -> set[int]:
        return {position for part in self.parts for position in part._match(scope)}


class _Combined(Filter):
    def __init__(self, operator: str, left: Filter, right: Filter) -> None:
        self.operator, self.left, self.right = operator, left, right

    def __repr__(self) -> str:
        return f"{self.left._operand()} {self.operator} {self.right._operand()}"

    def _key(self) -> Hashable:
        return frozenset({self.left, self.right}) if self.operator == "&" else (self.left, self.right)

    def _operand(self) -> str:
        return f"({self!r})"

    def _match(self, scope: Scope) -> set[int]:
        left, right = self.left._match(scope), self.right._match(scope)
        found = left & right if self.operator == "&" else left - right
        # An empty side is an empty list, which asks for nothing on purpose.
        if left and right and not found:
            why = "have no leaf in common" if self.operator == "&" else "cancel: the right covers the left"
            raise scope.nothing(repr(self), f" Its two sides {why}.")
        return found


class _Not(Filter):
    def __init__(self, inner: Filter) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        return f"~{self.inner._operand()}"

    def _match(self, scope: Scope) -> set[int]:
        excluded = self.inner._match(scope)
        found = set(range(len(scope.leaves))) - excluded
        if excluded and not found:
            raise scope.nothing(repr(self), " It excludes every leaf. To select nothing, use [].")
        return found
