"""One pass over the union, and its comparison with the loop."""

from __future__ import annotations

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
from fgrad.per_example.union.cutting import Cutter, Segments
from fgrad.per_example.union.owners import Inseparable, Owners, Rows
from fgrad.per_example.union.sizes import Size
from fgrad.transforms.reverse import Reverse
from fgrad.tree.core import Tree

FEWEST = 8  # graphs for which a union and its check cost less than the loop
_LARGEST = 2**14  # values in a graph. Beyond that Python's share is small, and a union outgrows the caches.

Evaluate = Callable[[Sequence[Tensor], Sequence[Any]], tuple[Any, Tree]]
Alone = Callable[[int], tuple[Tensor, Tree, list[Tensor | None]]]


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
    if sum(map(graphs.count_values, examples.columns)) > _LARGEST:
        return None
    owners = Owners(len(indices), params[0].device)
    try:
        with torch.inference_mode(False):
            batch, sizes = _labelled(examples.for_union(indices), owners)
            found = _cut(evaluate, params, batch, owners)
            owners.is_over = True
            with muted():
                return _checked(found, alone, {row: indices[row] for row in _samples(sizes)})
    except Exception as error:  # the loop raises it again, if it is the user's
        if is_out_of_memory(error):
            raise
        reason = str(error) if isinstance(error, Inseparable) else f"it fails at {users_line(error)}"
        return f"the graphs cannot run as one batch: {owners.failure or reason}"
    finally:
        owners.is_over = True


def _labelled(batch: graphs.Union, owners: Owners) -> tuple[Any, list[tuple[int, ...]]]:
    """The arguments of the loss, and how many rows of each kind each example has in them."""
    known: dict[tuple[int, ...], Rows] = {(1,) * owners.size: owners.each}

    def rows_of(counts: Tensor) -> Rows:
        if (key := tuple(counts.tolist())) not in known:
            known[key] = owners.repeated(counts)
        return known[key]

    def label_graphs(union: Any) -> Any:
        for tensor, dim, counts, is_position in graphs.parts(union):
            rows = owners.new(len(tensor)) if counts is None else rows_of(counts)
            owners.label(tensor, dim, rows, is_position)
        graphs.replace_counts(union, lambda counts: Size(owners, int(counts.sum()), rows_of(counts)))
        return graphs.only_plain_tensors(union, _unread(owners))

    def label(leaf: Any, axis: int | None) -> Any:
        if axis is None:
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        if isinstance(leaf, Tensor):
            owners.label(leaf := leaf.clone(), axis, owners.each)
        elif graphs.is_list(leaf):  # of length 1, as in the loop
            return [label_graphs(graphs.collated(leaf))]
        elif graphs.is_batch(leaf):
            return label_graphs(leaf)
        elif isinstance(leaf, list | tuple):
            return _unread(owners)
        return leaf

    labelled = batch.rebuild([label(*pair) for pair in batch.leaves])
    return labelled, list(zip(*known, strict=True))


def _unread(owners: Owners) -> object:
    """Stands in for a list with a plain value for each graph, by which Python could treat them apart."""

    def read(*_: Any) -> Any:
        owners.fail(f"it reads a list or dict with a value for each graph at {users_line()}")

    methods = ("__getitem__", "__iter__", "__contains__", "__len__", "__eq__", "__repr__")
    return type("Unread", (), dict.fromkeys(methods, read) | {"__hash__": object.__hash__})()


def _samples(sizes: list[tuple[int, ...]]) -> list[int]:
    """The graphs to check. Sizes of 0 and 1 change what `squeeze` and broadcasting do, so one of each sort.

    The last is taken, since the union numbers the nodes of the first graph as they are alone.
    """
    return list({tuple(min(n, 2) for n in counts): row for row, counts in enumerate(sizes)}.values())


def _cut(evaluate: Evaluate, params: Sequence[Tensor], batch: Any, owners: Owners) -> Separated:
    with Reverse() as scope:
        tracked = [scope.track(tensor) for tensor in params]
        watcher, cutter = Watcher(tracked, EMPTY, Keys()), Cutter(owners, scope)
        if scope.keeps_graph:
            owners.fail("the result will be differentiated again")

        def run() -> tuple[Tensor, Tree]:
            with dispatch.Dispatching(owners), cutter.levels:
                loss, aux = cutter.around(lambda: evaluate(tracked, batch))
                owners.is_watched = True
                aux = tree.map(lambda leaf: leaf.agreed(leaf.each()) if type(leaf) is Size else leaf, aux)
                return cutter.stacked(loss), map_tensor_leaves(cutter.stacked, aux)

        result = watcher.run(run)
        if owners.failure or isinstance(result, Outcome):
            owners.fail("it writes to a parameter")
        loss, aux = result
        if watcher.backward_code or any(_torch.version(t) != version for t, version in cutter.inputs):
            owners.fail("it has a hook or an autograd.Function, or overwrites a layer's input")
        if scope.inspect([loss, *tensor_leaves(aux)], watcher) or scope.keeps_graph:
            owners.fail("the result will be differentiated again")
        owners.settle()
        for tensor in loss, *filter(owners.of, tensor_leaves(aux)):
            label = owners.of(tensor)
            is_each = label and label.axis == 0 and torch.equal(label.rows.owners, owners.each.owners)
            if not is_each or owners.is_position(tensor):
                owners.fail("the loss or its aux is not one value for each graph")
        grads = scope.gradients(loss.sum(), [*tracked, *(record.edge for record in cutter.records)])
        if any(g is not None for g in grads[: len(tracked)]):
            owners.fail("it uses a parameter in an operation whose gradient cannot be cut by graph")
        found, routes = _terms(scope, cutter, tracked, grads[len(tracked) :])
    specs = [TensorSpec(tuple(t.shape), t.dtype, t.device) for t in params]
    leaves = [LeafGrads.of(spec, owners.size, own) for spec, own in zip(specs, found, strict=True)]
    aux = map_tensor_leaves(lambda tensor: tensor.detach().clone(), aux)
    return Separated(loss.detach().reshape(owners.size), aux, leaves, routes)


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


def _checked(found: Separated, alone: Alone, chosen: dict[int, int]) -> Separated:
    """The result, if it is the loop's on some examples. `chosen` has their rows, and their indices."""
    size, truths = len(found.loss), {row: alone(index) for row, index in chosen.items()}

    def stacked(ours: Any, theirs: Any) -> Any:
        return ours.reshape(size, *theirs.shape) if isinstance(ours, Tensor) else ours

    found = found._replace(aux=tree.map(stacked, found.aux, truths[min(truths)][1]))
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
