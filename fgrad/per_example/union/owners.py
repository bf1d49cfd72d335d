"""Which example each row of each tensor belongs to. A kernel that may mix two examples ends the pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._torch import dispatch
from fgrad._torch.calls import Args, Kwargs, tensors_in
from fgrad.errors import users_line

_LABEL = "fgrad_rows"


class Inseparable(Exception):
    """Says why the examples cannot be told apart in one pass."""


@dataclass(eq=False)
class Rows:
    """The example of each row. A row of constants, such as a self-loop's, has -1 until an example uses it."""

    owners: Tensor
    tracker: Owners

    def __len__(self) -> int:
        return self.owners.shape[0]

    def __bool__(self) -> bool:
        return True


class Label(NamedTuple):
    """The rows lie along `axis`. Without one, the whole tensor belongs to the one owner."""

    axis: int | None
    rows: Rows


class Owners:
    """A handler for `Dispatching`. Tensors without a label depend on no example's values."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.each = Rows(torch.arange(size, device=device), self)
        self.failure: str | None = None  # kept, since the user's code may swallow the error
        self.is_paused = False
        self._links: list[tuple[Rows, Rows, Tensor | None]] = []
        self._filled: dict[int, Tensor] = {}  # by their memory: constants that examples were written into

    def label(self, tensor: Tensor, axis: int | None, rows: Rows) -> None:
        vars(tensor)[_LABEL] = Label(axis, rows)

    def of(self, value: Any) -> Label | None:
        label: Label | None = vars(_torch.raw(value)).get(_LABEL) if isinstance(value, Tensor) else None
        return label if label and label.rows.tracker is self else None

    def fail(self, what: str) -> NoReturn:
        self.failure = self.failure or what
        raise Inseparable(self.failure)

    def new(self, count: int) -> Rows:
        return Rows(torch.full((count,), -1, device=self.device), self)

    def link(self, first: Rows, second: Rows, index: Tensor | None = None) -> None:
        """Row `k` of `first` must have the owner of row `index[k]` of `second`."""
        if index is not None:
            self._links.append((first, second, index.to(self.device, torch.int64, copy=True)))
        elif first is not second:
            self._links.append((first, second, None))

    def settle(self) -> None:
        """Spread the owners along the links, in both directions, until nothing changes."""
        has_changed = True
        while has_changed:
            has_changed, links, self._links = False, self._links, []
            for first, second, index in links:
                ours, theirs = first.owners, second.owners if index is None else second.owners[index]
                if not torch.equal(ours, theirs):
                    if ((ours != theirs) & (torch.minimum(ours, theirs) >= 0)).any():
                        self.fail("it brings the rows of different graphs together")
                    has_changed, first.owners = True, torch.maximum(ours, theirs)
                    second.owners = (
                        first.owners
                        if index is None
                        else second.owners.scatter_reduce(0, index % len(second), first.owners, "amax")
                    )
                elif not len(first) or ours.min() >= 0:
                    continue
                self._links.append((first, second, index))

    def __call__(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        result = operator(*args, **kwargs)
        if self.is_paused:
            return result
        given = tensors_in([*args, *kwargs.values()])
        labels = list(map(self.of, given))
        for tensor, label in zip(given, labels, strict=True):
            if label is None and self._filled and _torch.storage_key(tensor) in self._filled:
                self.fail(f"it writes the graphs' values through a view, before {users_line()}")
        name, is_pointwise = dispatch.kind_of(operator)
        if not any(labels) or name in _CONSTANTS:
            return result
        outputs = tensors_in([result])
        first, *others = filter(None, labels)
        found: Label | None = None
        if outputs and all(t.layout == torch.strided for t in (*given, *outputs)):
            if first.axis is None and all(other == first for other in others):
                found = first
            elif rule := RULES.get(name, _aligned if is_pointwise else None):
                found = rule(self, outputs[0], dispatch.named_arguments(operator, args, kwargs))
        if found is None:
            what = f"its `{name}` may mix graphs" if outputs else "it reads a graph's value in Python"
            self.fail(f"{what} at {users_line()}")
        for output in outputs:
            if any(output is t and label is None for t, label in zip(given, labels, strict=True)):
                self._filled[_torch.storage_key(output)] = output
            self.label(output, *found)
        return result

    def joined(self, labels: Sequence[Label | None]) -> Label | None:
        """The one label of tensors that lie side by side."""
        first, *others = filter(None, labels)
        if any((other.axis, len(other.rows)) != (first.axis, len(first.rows)) for other in others):
            return None
        for other in others:
            self.link(first.rows, other.rows)
        return None if first.axis is None else first


# (owners, the first output, the arguments by name) -> the label of the outputs, or None if they may mix.
Rule = Callable[[Owners, Tensor, dict[str, Any]], Label | None]
RULES: dict[str, Rule] = {}
_CONSTANTS = frozenset(
    name for kind in ("zeros", "ones", "full", "empty") for name in (f"new_{kind}", f"{kind}_like")
)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _only(owners: Owners, given: dict[str, Any]) -> tuple[Tensor, int, Rows] | None:
    """The first argument with its axis and rows, unless another has a label too."""
    first, *others = tensors_in(given.values())
    label = owners.of(first)
    if label is None or label.axis is None or any(map(owners.of, others)):
        return None
    return first, label.axis, label.rows


@_rule(
    "_to_copy clone detach alias copy expand fill masked_fill where leaky_relu elu celu gelu silu mish "
    "repeat softplus hardtanh hardswish log_sigmoid_forward _prelu_kernel mse_loss smooth_l1_loss huber_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)
def _aligned(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    """Entry by entry, with broadcasting."""
    labels = []
    for tensor in tensors_in(given.values()):
        if label := owners.of(tensor):
            axis = -1 if label.axis is None else label.axis + output.ndim - tensor.ndim
            if axis < 0 or output.shape[axis] != len(label.rows):
                return None
            labels.append(Label(axis, label.rows))
    return owners.joined(labels)


@_rule("view _unsafe_view squeeze unsqueeze")
def _reshaped(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    if not (found := _only(owners, given)):
        return None
    tensor, old, rows = found
    before, count = math.prod(tensor.shape[:old]), len(rows)
    axes = [axis for axis in range(output.ndim) if math.prod(output.shape[:axis]) == before]
    for axis in axes:
        if output.shape[axis] == count:
            return Label(axis, rows)
    if not axes or not output.numel() or output.numel() != tensor.numel():
        return None
    new = owners.new(output.shape[axes[-1]])
    few, many = sorted([rows, new], key=len)
    if len(many) % len(few):
        return None
    owners.link(many, few, torch.arange(len(many)) // (len(many) // len(few)))
    return Label(axes[-1], new)


@_rule("t transpose permute")
def _permuted(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    if not (found := _only(owners, given)):
        return None
    _, axis, rows = found
    if "dims" in given:
        return Label([dim % output.ndim for dim in given["dims"]].index(axis), rows)
    a, b = given.get("dim0", 0) % output.ndim, given.get("dim1", -1) % output.ndim
    return Label({a: b, b: a}.get(axis, axis), rows)


@_rule(
    "select slice split split_with_sizes unbind sum mean amax amin max min argmax argmin any all var prod "
    "logsumexp linalg_vector_norm cumsum _softmax _log_softmax sort topk"
)
def _along(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    """Along other axes than that of the rows."""
    if not (found := _only(owners, given)) or given.get("dim") in (None, []):
        return None
    tensor, axis, rows = found
    dims = [dim % tensor.ndim for dim in (given["dim"] if isinstance(given["dim"], list) else [given["dim"]])]
    if axis in dims and "step" in given:  # a slice
        places = torch.arange(len(rows))[given["start"] : given["end"] : given["step"]]
        owners.link(part := owners.new(len(places)), rows, places)
        return Label(axis, part)
    if axis in dims and "index" in given:  # one row
        owners.settle()
        owner = rows.owners[given["index"]]
        return Label(None, Rows(owner[None], owners)) if owner >= 0 else None
    if axis in dims:
        return None
    return Label(axis - (sum(dim < axis for dim in dims) if output.ndim < tensor.ndim else 0), rows)


@_rule("mm addmm bmm native_layer_norm native_batch_norm nll_loss_forward")
def _row_by_row(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    """Each entry of the first axis is a problem of its own."""
    per_row = {"self", "mat1", "input", "target", *(["mat2"] if output.ndim == 3 else [])}
    if "mat1" in given:
        per_row.remove("self")  # the bias
    if given.get("training") or output.ndim <= len(given.get("normalized_shape", ())):
        return None
    labels = {name: label for name, value in given.items() if (label := owners.of(value))}
    label = owners.joined(list(labels.values())) if labels.keys() <= per_row else None
    return label if label and label.axis == 0 else None


@_rule("cat stack")
def _concatenated(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    dim, parts = given["dim"] % output.ndim, given["tensors"]
    labels = list(map(owners.of, parts))
    is_stack = all(part.ndim < output.ndim for part in parts)
    if any(label and label.axis not in (None, -1 if is_stack else dim) for label in labels):
        label = owners.joined(labels)
        if label is None or label.axis is None:
            return None
        return Label(label.axis + (is_stack and dim <= label.axis), label.rows)
    sizes = [1 if is_stack else part.shape[dim] if part.ndim == output.ndim else 0 for part in parts]
    if all(label and label.axis is None for label in labels):
        each = torch.cat([label.rows.owners for label in labels if label])
        return Label(dim, Rows(each.repeat_interleave(torch.tensor(sizes, device=each.device)), owners))
    rows = owners.new(output.shape[dim])
    for label, places in zip(labels, torch.arange(len(rows)).split(sizes), strict=True):
        if label and label.axis is None:
            return None
        if label:
            owners.link(label.rows, rows, places)
    return Label(dim, rows)


def _one_index(given: dict[str, Any]) -> tuple[int, Tensor] | None:
    """The axis and the vector that indexes it."""
    if isinstance(given.get("indices"), list):
        used = [(dim, index) for dim, index in enumerate(given["indices"]) if index is not None]
        return used[0] if len(used) == 1 and used[0][1].ndim == 1 else None
    return (given["dim"] % given["self"].ndim, given["index"]) if given["index"].ndim == 1 else None


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _indexed(owners: Owners, index: Tensor) -> tuple[Tensor, Rows | None]:
    """The positions that an index or a mask names, and whose they are."""
    label = owners.of(index)
    if label and label.axis is None:
        owners.fail(f"it picks from all graphs by an index of one at {users_line()}")
    if not _is_mask(index):
        return index, label.rows if label else None
    places = index.nonzero()[:, 0]
    if label is None:
        return places, None
    owners.link(rows := owners.new(len(places)), label.rows, places)
    return places, rows


@_rule("embedding")
def _looked_up(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    return None if owners.of(given["weight"]) else owners.of(given["indices"])


@_rule("index_select index")
def _picked(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    if not (found := _one_index(given)):
        return None
    (dim, index), source = found, owners.of(given["self"])
    if source and source.axis != dim:
        return None if owners.of(index) else source
    places, rows = _indexed(owners, index)
    rows = owners.new(len(places)) if rows is None else rows
    if source:
        owners.link(rows, source.rows, places)
    return Label(dim, rows)


@_rule("scatter scatter_add scatter_reduce index_add index_put")
def _scattered(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    values: Any = given.get("src", given.get("source", given.get("values")))
    index, target, sent = given.get("index"), owners.of(given["self"]), owners.of(values)
    if index is not None and index.ndim > 1:  # one vector, broadcast over the features
        dim = given["dim"] % index.ndim
        others = [axis for axis in range(index.ndim) if axis != dim]
        label = owners.of(index)
        if any(index.stride(a) and index.shape[a] > 1 for a in others) or (label and label.axis != dim):
            return None
        places, rows = index.as_strided([index.shape[dim]], [index.stride(dim)]), label and label.rows
    elif found := _one_index(given):
        dim, (places, rows) = found[0], _indexed(owners, found[1])
    else:
        return None
    if any(label and label.axis != dim for label in (target, sent)):
        return None
    if sent and (values.ndim != output.ndim or len(sent.rows) != len(places)):
        return None
    result = target or Label(dim, owners.new(output.shape[dim]))
    for entries in rows, sent and sent.rows:
        if entries is not None:
            owners.link(entries, result.rows, places)
    return result
