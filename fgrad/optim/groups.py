"""Optimizers for parts of the parameters."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import nn

from fgrad.optim.leaves import Leaves
from fgrad.optim.subsets import Assign, Mask, MaskLike, by_filters, only, overlaid, part_of, spread
from fgrad.optim.transformations import GradientTransformation, checked, foreign_state
from fgrad.tree import core
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place


class MaskedState(NamedTuple):
    inner_state: Any


class PartitionState(NamedTuple):
    inner_states: dict[Hashable, MaskedState]


def masked(
    inner: GradientTransformation, mask: MaskLike, *, mask_compatible_extra_args: bool = False
) -> GradientTransformation:
    """Apply a transformation to some of the leaves. The other gradients pass through unchanged.

    To freeze some leaves, mask `set_to_zero()`.

    >>> halve = fgrad.optim.masked(fgrad.optim.scale(0.5), "w")
    >>> grads = {"w": torch.tensor(2.0), "b": torch.tensor(2.0)}
    >>> halve.update(grads, halve.init(grads))[0]
    {'w': tensor(1.), 'b': tensor(2.)}

    Args:
        inner: The transformation. It sees None in place of the other leaves.
        mask: A :doc:`filter </docs/reference/filters>`, a tree of booleans, or a function from the parameters
            to such a tree. It is applied on every step, so it should go by name or shape.
        mask_compatible_extra_args: Whether to mask each keyword argument of `update` that is a tree like the
            gradients too.

    Returns:
        A :class:`GradientTransformation`.
    """
    group = _Group("masked", checked("masked", "inner", inner), mask_compatible_extra_args)
    flags = Mask("masked", mask)

    def init(params: Tree) -> MaskedState:
        return group.init(params, flags(params))

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, MaskedState]:
        updates, state = group.update(grads, flags(grads), state, params, extra)
        return overlaid(grads, updates), state

    return GradientTransformation(init, update)


def partition(
    transforms: Mapping[Any, GradientTransformation],
    param_labels: Tree = None,
    *,
    mask_compatible_extra_args: bool = False,
) -> GradientTransformation:
    """Give each group of the parameters an optimizer of its own.

    >>> optimizer = fgrad.optim.partition({"head": fgrad.optim.sgd(0.1), ...: fgrad.optim.set_to_zero()})
    >>> grads = {"body": torch.tensor(1.0), "head": torch.tensor(1.0)}
    >>> optimizer.update(grads, optimizer.init(grads))[0]
    {'body': tensor(0.), 'head': tensor(-0.1000)}

    Args:
        transforms: A dict of filter to optimizer. A tensor goes to the first filter that selects it, and the
            key `...` takes the rest.
        param_labels: For Optax's form, a tree of labels, or a function from the parameters to one. The keys
            of `transforms` are then labels.
        mask_compatible_extra_args: As in :func:`masked`.

    Returns:
        A :class:`GradientTransformation`.
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(
            f"partition: transforms is {describe(transforms)}. Pass a dict of filter to optimizer, such as "
            '{"head": adam(1e-2), ...: adam(1e-4)}.'
        )
    keys = list(transforms)
    # A file can hold a string as a key, but not every filter or label.
    names = [key if isinstance(key, str) else number for number, key in enumerate(keys)]
    groups = [
        _Group("partition", checked("partition", f"the entry {key!r}", inner), mask_compatible_extra_args)
        for key, inner in transforms.items()
    ]
    assign = (
        by_filters("partition", keys, "an optimizer, or set_to_zero() to freeze them")
        if param_labels is None
        else _by_labels(keys, param_labels)
    )

    def members(tree: Tree) -> list[list[bool]]:
        numbers = assign(tree)
        return [[number == own for number in numbers] for own in range(len(groups))]

    def init(params: Tree) -> PartitionState:
        rows = zip(names, groups, members(params), strict=True)
        return PartitionState({name: group.init(params, flags) for name, group, flags in rows})

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, PartitionState]:
        if not isinstance(state, PartitionState) or state.inner_states.keys() != set(names):
            raise foreign_state("partition", f"a PartitionState of the groups {names}", state)
        updates = grads
        states: dict[Hashable, MaskedState] = {}
        for name, group, flags in zip(names, groups, members(grads), strict=True):
            part, states[name] = group.update(grads, flags, state.inner_states[name], params, extra)
            updates = overlaid(updates, part)
        return updates, PartitionState(states)

    return GradientTransformation(init, update)


class _Group(NamedTuple):
    owner: str
    inner: GradientTransformation
    masks_extra: bool

    def init(self, params: Tree, flags: list[bool]) -> MaskedState:
        if isinstance(params, nn.Module):
            Leaves(self.owner, "params", params).check_trainable()  # says how to convert it
        return MaskedState(self.inner.init(only(params, flags)))

    def update(
        self, grads: Tree, flags: list[bool], state: Any, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, MaskedState]:
        if not isinstance(state, MaskedState):
            raise foreign_state(self.owner, "MaskedState", state)
        own = only(grads, flags)
        if own is None:  # the one tensor is left out
            return None, state
        if self.masks_extra:
            like = core.structure(grads)
            extra = {k: only(v, flags) if core.structure(v) == like else v for k, v in extra.items()}
        if params is not None and callable(loss := extra.get("value_fn")):
            extra = extra | {"value_fn": lambda part, **more: loss(overlaid(params, part), **more)}
        weights = None if params is None else part_of(params, own, self.owner)
        updates, new = self.inner.update(own, state.inner_state, weights, **extra)
        return updates, MaskedState(new)


def _by_labels(keys: list[Hashable], param_labels: Tree) -> Assign:
    def assign(tree: Tree) -> list[int | None]:
        labels = spread(param_labels, tree, "partition", "param_labels")
        for path, label in zip(core.paths(tree), labels, strict=True):
            if label not in keys:
                raise ValueError(
                    f"partition: the label at {place(path)} is {label!r}, but transforms has only {keys}. "
                    "Add an optimizer for it, or set_to_zero() to freeze it."
                )
        return [keys.index(label) for label in labels]

    return assign
