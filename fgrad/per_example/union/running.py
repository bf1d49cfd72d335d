"""One pass over the union, and its comparison with the loop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.indices import Indices
from fgrad._core.output import muted
from fgrad._core.plan import EMPTY
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import Outcome, Watcher, running
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.terms import Dense, Term
from fgrad._kernels.draws import Keys
from fgrad._torch import dispatch
from fgrad.errors import is_out_of_memory, users_line
from fgrad.per_example import graphs
from fgrad.per_example.backward import UNUSED, Route
from fgrad.per_example.examples import Examples
from fgrad.per_example.union.cutting import Cutter, Numbers, Segments
from fgrad.per_example.union.owners import Inseparable, Owners, Rows
from fgrad.transforms.reverse import Reverse
from fgrad.tree.core import Tree

FEWEST = 8  # graphs for which a union and its check cost less than the loop
_LARGEST = 2**14  # values in a graph. Beyond that Python's share is small, and a union outgrows the caches.

Evaluate = Callable[[Sequence[Tensor], Sequence[Any]], tuple[Any, Tree]]
Alone = Callable[[int], tuple[Tensor, Tree, list[Tensor | None]]]
Used = list[tuple[complex, bool]]  # the numbers in a union's arithmetic, and whether the result was the loss


class Separated(NamedTuple):
    loss: Tensor
    aux: Tree
    leaves: list[LeafGrads]
    routes: list[Route]


def separated(
    evaluate: Evaluate, alone: Alone, params: Sequence[Tensor], examples: Examples, indices: Indices
) -> Separated | str | None:
    """The gradients of these examples, or why the loop must give them. None if the loop is the faster way.

    `evaluate(params, batch)` is the loss with its aux, and `alone(index)` is one turn of the loop.
    """
    if running.watchers or not dispatch.is_unobserved():
        return "graphs run one at a time inside another transform"
    is_full = all(tensor.dtype in (torch.float32, torch.float64) for tensor in params)
    if not is_full or _torch.autocast_is_on() or len({tensor.device for tensor in params}) != 1:
        return "graphs run together only in float32 or float64, on one device"
    reasons = []
    for joins_lists in (False, True) if any(map(graphs.is_list, examples.columns)) else (False,):
        owners = Owners(len(indices), params[0].device)
        try:
            with torch.inference_mode(False):
                union = examples.for_union(indices)
                if sum(graphs.count_values(leaf) for leaf, _ in union.leaves) > _LARGEST * len(indices):
                    return None
                batch, sizes = _labelled(union, owners, joins_lists)
                found, used = _cut(evaluate, params, batch, owners)
                with muted():
                    chosen = {row: indices[row] for row in _extremes(sizes, len(indices))}
                    return _checked(found, used, alone, chosen)
        except Exception as error:  # the loop raises it again, if it is the user's
            if is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, Inseparable) else f"it fails at {users_line(error)}"
            reasons.append(owners.failure or reason)
    return f"the graphs cannot run as one batch: {', or '.join(dict.fromkeys(reasons))}"


def _labelled(batch: graphs.Union, owners: Owners, joins_lists: bool) -> tuple[Any, list[Tensor]]:
    """The arguments of the loss, and how many rows each example has in each of their tensors."""
    sizes: list[Tensor] = []
    known: dict[tuple[int, ...], Rows] = {(1,) * owners.size: owners.each}

    def label(leaf: Any, axis: int | None) -> Any:
        if axis is None:
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        if isinstance(leaf, Tensor):
            owners.label(leaf := leaf.clone(), axis, owners.each)
        elif graphs.is_list(leaf) and joins_lists:  # for a loss that takes them one by one
            return [label(graphs.collated(leaf), 0)]
        elif graphs.is_list(leaf):
            shapes = []
            for number, graph in enumerate(leaf):
                rows, tensors = Rows(owners.each.owners[number : number + 1], owners), graphs.tensors(graph)
                shapes.append([tensor.numel() for tensor in tensors])
                for tensor in tensors:
                    owners.label(tensor, None, rows)
            sizes.extend(torch.tensor(shapes).T)
        elif graphs.is_batch(leaf):
            leaf = graphs.without_lists(leaf.clone(), _unread(owners))
            for tensor, dim, counts in graphs.layout(leaf):
                if (key := tuple(counts.tolist())) not in known:
                    known[key] = Rows(owners.each.owners.repeat_interleave(counts.to(owners.device)), owners)
                    sizes.append(counts)
                owners.label(tensor, dim, known[key])
        elif isinstance(leaf, list | tuple):
            return _unread(owners)
        return leaf

    return batch.rebuild([label(*pair) for pair in batch.leaves]), sizes


def _unread(owners: Owners) -> object:
    """Stands in for a list with a plain value for each graph, by which Python could treat them apart."""

    def read(*_: Any) -> Any:
        owners.fail(f"it reads a list with a value for each graph at {users_line()}")

    methods = ("__getitem__", "__iter__", "__contains__", "__len__", "__eq__", "__repr__")
    return type("Unread", (), dict.fromkeys(methods, read) | {"__hash__": object.__hash__})()


def _extremes(sizes: list[Tensor], size: int) -> list[int]:
    """The graphs to check: those with the fewest and most rows of each kind, and two at least.

    No kernel shows what Python does with a size. The last of equals is taken, since only the first graph's
    node numbers are the same in the union.
    """
    last = size - 1
    varying = [counts.flip(0) for counts in sizes if counts.min() < counts.max()]
    chosen: set[int] = set()
    for counts in varying:
        for extreme in counts.min(), counts.max():
            rows = [last - row for row in (counts == extreme).nonzero()[:, 0].tolist()]
            chosen.update(rows[:1] if chosen.isdisjoint(rows) else ())
    return sorted(chosen or {last // 2, last})


def _cut(evaluate: Evaluate, params: Sequence[Tensor], batch: Any, owners: Owners) -> tuple[Separated, Used]:
    with Reverse() as scope:
        tracked = [scope.track(tensor) for tensor in params]
        watcher, cutter = Watcher(tracked, EMPTY, Keys()), Cutter(owners, scope)
        if scope.keeps_graph:
            owners.fail("the result will be differentiated again")

        def run() -> tuple[Tensor, Tree, Used]:
            with dispatch.Dispatching(owners), cutter.levels:
                loss, aux = cutter.around(lambda: evaluate(tracked, batch))
                used = [(number, result == id(loss)) for number, result in cutter.numbers]
                return cutter.stacked(loss), map_tensor_leaves(cutter.stacked, aux), used

        result = watcher.run(run)
        if owners.failure or isinstance(result, Outcome):
            owners.fail("it writes to a parameter")
        loss, aux, used = result
        if watcher.backward_code or any(_torch.version(t) != version for t, version in cutter.inputs):
            owners.fail("it has a hook or an autograd.Function, or overwrites a layer's input")
        if scope.inspect([loss, *tensor_leaves(aux)], watcher) or scope.keeps_graph:
            owners.fail("the result will be differentiated again")
        owners.settle()
        for tensor in loss, *filter(owners.of, tensor_leaves(aux)):
            label = owners.of(tensor)
            if not (label and label.axis == 0 and torch.equal(label.rows.owners, owners.each.owners)):
                owners.fail("the loss or its aux is not one value for each graph")
        grads = scope.gradients(loss.sum(), [*tracked, *(record.edge for record in cutter.records)])
        if any(g is not None for g in grads[: len(tracked)]):
            owners.fail("it uses a parameter in an operation whose gradient cannot be cut by graph")
        found, routes = _terms(scope, cutter, tracked, grads[len(tracked) :])
    specs = [TensorSpec(tuple(t.shape), t.dtype, t.device) for t in params]
    leaves = [LeafGrads.of(spec, owners.size, own) for spec, own in zip(specs, found, strict=True)]
    aux = map_tensor_leaves(lambda tensor: tensor.detach().clone(), aux)
    return Separated(loss.detach().reshape(owners.size), aux, leaves, routes), used


def _terms(
    scope: Reverse, cutter: Cutter, tracked: list[Tensor], grads: Sequence[Tensor | None]
) -> tuple[list[list[Term]], list[Route]]:
    owners, places = cutter.owners, {id(tensor): n for n, tensor in enumerate(tracked)}
    found: list[list[Term]] = [[] for _ in tracked]
    derived: list[tuple[Tensor, Tensor]] = []
    segments: dict[Rows, Segments] = {}
    with torch.no_grad():
        for record, g in zip(cutter.records, grads, strict=True):
            if g is None:
                continue
            g, rows = g.movedim(record.axis, 0), record.rows
            if not len(rows):
                continue
            if rows.owners.min() < 0 and g.reshape(len(rows), -1)[rows.owners < 0].any():
                owners.fail("a layer is applied to rows that belong to no graph")
            if rows not in segments:
                segments[rows] = Segments(rows.owners, owners.size)
            for tensor, make in record.makers:
                term = make(segments[rows], g)
                if id(tensor) in places:
                    found[places[id(tensor)]].append(term)
                else:
                    derived.append((tensor, term.dense().to(tensor.dtype)))
    routes = [Route("factored") if own else UNUSED for own in found]
    if derived:
        with _torch.VmapLevel(owners.size) as level:
            pulled = scope.gradients([t for t, _ in derived], tracked, [level.wrap(g) for _, g in derived])
        for place, g in enumerate(pulled):
            if g is not None:
                found[place].append(Dense.of(level.unwrap(g)))
                routes[place] = Route("dense", "reshaped or changed before use")
    return found, routes


def _checked(found: Separated, used: Used, alone: Alone, chosen: dict[int, int]) -> Separated:
    """The result, if it is the loop's on some examples. `chosen` has their rows, and their indices."""
    size, numbers = len(found.loss), Numbers()
    (first, index), *others = chosen.items()
    truths = {first: numbers.around(lambda: alone(index))} | {row: alone(index) for row, index in others}
    # A size may scale a term that is zero for the examples that are checked.
    stray = collections.Counter(number for number, _ in used) - numbers.counts
    if stray.total() == 1 and used[-1] in ((size, True), (1 / size, True)) and used[-1][0] in stray:
        # A sum, divided by the number of graphs.
        leaves = [leaf.scaled(torch.full((size,), size)) for leaf in found.leaves]
        found = found._replace(loss=found.loss * size, leaves=leaves)
    elif stray:
        raise Inseparable(f"it computes with the number {next(iter(stray))}, which depends on the batch")

    def stacked(ours: Any, theirs: Any) -> Any:
        return ours.reshape(size, *theirs.shape) if isinstance(ours, Tensor) else ours

    found = found._replace(aux=tree.map(stacked, found.aux, truths[first][1]))
    if not all(_agrees(found, row, *truth) for row, truth in truths.items()):
        raise Inseparable("a graph's loss or gradient in the batch is not what it is alone")
    return found


def _agrees(found: Separated, row: int, loss: Tensor, aux: Tree, grads: list[Tensor | None]) -> bool:
    dtypes = [found.loss.dtype, *(leaf.spec.dtype for leaf in found.leaves)]
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.7
    ours = [leaf[row : row + 1].dense()[0] for leaf in found.leaves]
    theirs = [torch.zeros_like(mine) if g is None else g for mine, g in zip(ours, grads, strict=True)]
    own_aux = tree.map(lambda leaf: leaf[row] if isinstance(leaf, Tensor) else leaf, found.aux)
    return (
        bool((found.loss[row] - loss).abs() <= tolerance * found.loss.abs().mean())
        and bool(tree.norm(tree.sub(ours, theirs)) <= tolerance * tree.norm(theirs))
        and tree.allclose(own_aux, aux, rtol=tolerance, atol=tolerance)
    )
