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
# Numbers of nodes, edges or graphs, as in `edge_index`. The union counts them from another start.
_POSITION = "fgrad_position"
ONE_ROW = -1  # as an axis. vmap takes out a row to learn its dtype, but nothing may be computed from it.


class Inseparable(Exception):
    """Says why the examples cannot be told apart in one pass."""


@dataclass(eq=False)
class Rows:
    """The example of each row. A row of constants has -1 until an example uses it."""

    owners: Tensor
    tracker: Owners

    def __len__(self) -> int:
        return self.owners.shape[0]

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: object) -> Rows:
        """A tensor's copy keeps its label."""
        return self


class Label(NamedTuple):
    """The rows lie along `axis`."""

    axis: int
    rows: Rows


class Owners:
    """A handler for `Dispatching`. Tensors without a label depend on no example."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.each = Rows(torch.arange(size, device=device), self)
        self.failure: str | None = None  # kept, since the user's code may swallow the error
        self.is_paused = self.is_over = False
        self.is_watched = False  # whether a call of torch from Python is running
        self._links: list[tuple[Rows, Rows, Tensor | None]] = []
        self._filled: dict[int, Tensor] = {}  # by their memory: constants that examples were written into

    def label(self, tensor: Tensor, axis: int, rows: Rows, is_position: bool = False) -> None:
        vars(tensor).update({_LABEL: Label(axis, rows), _POSITION: is_position})

    def is_position(self, value: Any) -> bool:
        return bool(self.of(value) and vars(_torch.raw(value))[_POSITION])

    def of(self, value: Any) -> Label | None:
        label: Label | None = vars(_torch.raw(value)).get(_LABEL) if isinstance(value, Tensor) else None
        return label if label and label.rows.tracker is self else None

    def fail(self, what: str) -> NoReturn:
        self.failure = self.failure or what
        raise Inseparable(self.failure)

    def new(self, count: int) -> Rows:
        return Rows(torch.full((count,), -1, device=self.device), self)

    def repeated(self, counts: Tensor) -> Rows:
        return Rows(self.each.owners.repeat_interleave(counts.to(self.device)), self)

    def counts(self, rows: Rows) -> Tensor:
        """How many of the rows each example has."""
        with _torch.functions_unwatched():
            self.settle()
            counts = torch.bincount(rows.owners + 1, minlength=self.size + 1)
            if counts[0]:
                self.fail(f"it counts rows that belong to no graph at {users_line()}")
            return counts[1:]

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
        if not self.is_watched:
            self.fail(f"it runs compiled code, which may use the size of a graph, at {users_line()}")
        outputs = tensors_in([result])
        found: Label | None = None
        rule = RULES.get(name, _aligned if is_pointwise else None)
        is_plain = all(t.layout == torch.strided for t in (*given, *outputs))
        if rule and outputs and is_plain and all(label.axis != ONE_ROW for label in labels if label):
            named = dispatch.named_arguments(operator, args, kwargs)
            found = rule(self, outputs[0], named)
        if found is None:
            what = f"its `{name}` may mix graphs" if outputs else "it reads a graph's value in Python"
            self.fail(f"{what} at {users_line()}")
        is_position = any(map(self.is_position, given)) and self._gives_positions(name, named, outputs[0])
        for output in outputs:
            if any(output is t and label is None for t, label in zip(given, labels, strict=True)):
                self._filled[_torch.storage_key(output)] = output
            self.label(output, *found, is_position)
        return result

    def _gives_positions(self, name: str, given: dict[str, Any], output: Tensor) -> bool:
        """Positions may be moved, compared with each other, and used as indices of rows."""
        if name.endswith("_like"):
            return False
        values = tensors_in(value for key, value in given.items() if key not in ("index", "indices"))
        kinds = set(map(self.is_position, [*values, given.get("other", values[0])]))
        if True not in kinds:
            return False
        if kinds != {True} or not (name in _COMPARISONS or (name in _MOVES and output.dtype in _INDICES)):
            self.fail(f"it computes with the numbers of nodes or graphs at {users_line()}")
        return name in _MOVES

    def joined(self, labels: Sequence[Label | None]) -> Label | None:
        """The one label of tensors that lie side by side."""
        first, *others = filter(None, labels)
        if any((other.axis, len(other.rows)) != (first.axis, len(first.rows)) for other in others):
            return None
        for other in others:
            self.link(first.rows, other.rows)
        return first


# (owners, the first output, the arguments by name) -> the label of the outputs, or None if they may mix.
Rule = Callable[[Owners, Tensor, dict[str, Any]], Label | None]
RULES: dict[str, Rule] = {}
_CONSTANTS = frozenset(["new_zeros", "new_ones", "new_full", "new_empty"])
_INDICES = (torch.int32, torch.int64)
_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_MOVES = frozenset(
    [
        "_to_copy",
        "clone",
        "detach",
        "alias",
        "expand",
        "repeat",
        "view",
        "_unsafe_view",
        "squeeze",
        "unsqueeze",
        "t",
        "transpose",
        "permute",
        "select",
        "slice",
        "split",
        "split_with_sizes",
        "unbind",
        "flip",
        "cat",
        "stack",
        "index",
        "index_select",
    ]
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
    if label is None or any(map(owners.of, others)):
        return None
    return first, label.axis, label.rows


@_rule(
    "_to_copy clone detach alias copy expand fill masked_fill where leaky_relu elu celu gelu silu mish "
    "repeat softplus hardtanh hardswish log_sigmoid_forward _prelu_kernel mse_loss smooth_l1_loss huber_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits zeros_like ones_like full_like empty_like"
)
def _aligned(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    """Entry by entry, with broadcasting."""
    labels = []
    for tensor in tensors_in(given.values()):
        if label := owners.of(tensor):
            axis = label.axis + output.ndim - tensor.ndim
            if output.shape[axis] != len(label.rows):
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
    "logsumexp linalg_vector_norm cumsum _softmax _log_softmax sort topk flip"
)
def _along(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    """Along other axes than that of the rows."""
    along = given.get("dim", given.get("dims"))
    if not (found := _only(owners, given)) or along in (None, []):
        return None
    tensor, axis, rows = found
    dims = [dim % tensor.ndim for dim in (along if isinstance(along, list) else [along])]
    is_whole = given.get("step") == 1 and not given["start"] and (given["end"] or 2**62) >= 2**62
    if axis in dims and "index" in given:
        return Label(ONE_ROW, rows)
    if axis in dims and not (is_whole and output.shape == tensor.shape):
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
    if any(label and (is_stack or label.axis != dim) for label in labels):
        label = owners.joined(labels)
        return label and Label(label.axis + (is_stack and dim <= label.axis), label.rows)
    if any(label is None and part.numel() for label, part in zip(labels, parts, strict=True)):
        return None  # each graph alone would get those rows
    each = [label.rows for label in labels if label]
    rows = Rows(torch.cat([part.owners for part in each]), owners)
    for part, places in zip(each, torch.arange(len(rows)).split(list(map(len, each))), strict=True):
        owners.link(part, rows, places)
    return Label(dim, rows)


def _one_index(given: dict[str, Any]) -> tuple[int, Tensor] | None:
    """The axis and the vector that indexes it."""
    if isinstance(given.get("indices"), list):
        used = [(dim, index) for dim, index in enumerate(given["indices"]) if index is not None]
        return used[0] if len(used) == 1 and used[0][1].ndim == 1 else None
    return (given["dim"] % given["self"].ndim, given["index"]) if given["index"].ndim == 1 else None


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _indexed(owners: Owners, index: Tensor) -> tuple[Tensor, Rows]:
    """The positions that an index or a mask names, and whose they are."""
    label = owners.of(index)
    if label is None:
        owners.fail(f"it picks rows by an index that is the same for all graphs at {users_line()}")
    if not _is_mask(index):
        return index, label.rows
    places = index.nonzero()[:, 0]
    owners.link(rows := owners.new(len(places)), label.rows, places)
    return places, rows


@_rule("embedding")
def _looked_up(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    ids = given["indices"]
    return None if owners.of(given["weight"]) or owners.is_position(ids) else owners.of(ids)


@_rule("index_select index")
def _picked(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    if not (found := _one_index(given)):
        return None
    (dim, index), source = found, owners.of(given["self"])
    if source and source.axis != dim:
        return None if owners.of(index) else source
    places, rows = _indexed(owners, index)
    if source:
        owners.link(rows, source.rows, places)
    elif owners.is_position(index):
        return None
    return Label(dim, rows)


@_rule("scatter scatter_add scatter_reduce index_add index_put")
def _scattered(owners: Owners, output: Tensor, given: dict[str, Any]) -> Label | None:
    values: Any = given.get("src", given.get("source", given.get("values")))
    index, target, sent = given.get("index"), owners.of(given["self"]), owners.of(values)
    if index is not None and index.ndim > 1:  # one vector, broadcast over the features
        dim = given["dim"] % index.ndim
        others = [axis for axis in range(index.ndim) if axis != dim]
        label = owners.of(index)
        if any(index.stride(a) and index.shape[a] > 1 for a in others) or not label or label.axis != dim:
            return None
        places, rows = index.as_strided([index.shape[dim]], [index.stride(dim)]), label.rows
    elif found := _one_index(given):
        dim, (places, rows) = found[0], _indexed(owners, found[1])
    else:
        return None
    if any(label and label.axis != dim for label in (target, sent)):
        return None
    if sent and (values.ndim != output.ndim or len(sent.rows) != len(places)):
        return None
    if not (target or any(map(owners.is_position, tensors_in([index, given.get("indices")])))):
        return None
    result = target or Label(dim, owners.new(output.shape[dim]))
    for entries in rows, sent and sent.rows:
        if entries is not None:
            owners.link(entries, result.rows, places)
    return result
