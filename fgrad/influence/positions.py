"""The product of one text's gradient with a vector, split over the text's tokens.

A *gate* is a one for each token, which multiplies the gradient where it passes that token. The product is
linear in the gates, so its derivative in them is each token's share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from fgrad import _torch
from fgrad._core.driver import guarded
from fgrad._core.interceptor import Interceptor
from fgrad._core.plan import UNFUSED
from fgrad._core.results import Loss, split_loss
from fgrad._torch.calls import Args, Func, Kwargs, map_tensors, operands, spellings, tensors_in, written
from fgrad.errors import relays
from fgrad.influence.texts import ids_in
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall

By = Literal["input", "label"]

# These read no more than the shape or the dtype of their further tensors.
_LIKE = frozenset(spellings("to", "type_as", "expand_as", "view_as", "reshape_as"))
# After these, as in a mixture of experts, a row's place no longer tells its token.
_REORDER = frozenset(spellings("index_select", "gather", "take_along_dim", "flip", "roll", "sort"))
_GATHER = frozenset(spellings("gather", "take_along_dim"))
_CHANNELS_FIRST = frozenset([F.conv1d, F.conv2d, F.conv_transpose1d])
_REORDERED = -1


class _Lookup(NamedTuple):
    """The model has looked up tokens of a text, from `start` on, in `rows` sequences of `length`."""

    text: int
    start: int
    rows: int
    length: int

    def places(self, device: torch.device) -> Tensor:
        return torch.arange(self.start, self.start + self.rows * self.length, device=device)


class _Entry(NamedTuple):
    """A call in which tensors of parameters alone meet the tokens. `aliases` stood in for them there."""

    output: GradientEdge
    weights: list[Tensor]
    aliases: list[Tensor]
    leaves: frozenset[int]
    lookup: _Lookup
    gate_shape: Sequence[int]


class _Prediction(NamedTuple):
    logits: Tensor
    labels: Tensor  # with an axis of size 1 in place of the classes
    lookup: _Lookup


class _Following(Interceptor):
    """Follows the tokens through the calls. A tensor belongs to the latest lookup that it depends on."""

    keeps_tensors = True

    def __init__(self, ids: Tensor, leaves: Sequence[Tensor], by: By) -> None:
        self.texts, self._by = [ids], by
        self.entries: list[_Entry] = []
        self.predictions: list[_Prediction] = []
        self.table: Tensor | None = None  # of the tokens
        self._lookups: list[_Lookup] = []
        self._lookup_of = WeakIdKeyDictionary()
        self._leaves_of = WeakIdKeyDictionary()
        for number, leaf in enumerate(leaves):
            self._leaves_of[leaf] = frozenset([number])

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        tensors, targets = operands(args, kwargs)[: 1 if func in _LIKE else None], written(func, args, kwargs)
        weights = list({id(t): t for t in tensors if t in self._leaves_of}.values())
        leaves = frozenset().union(*(self._leaves_of[weight] for weight in weights))
        number = self._lookup(func, args, kwargs)
        if number is None:
            number = max((self._lookup_of[t] for t in tensors if t in self._lookup_of), default=None)
            if number is not None and self._by == "label" and number != _REORDERED:
                args = self._noting_labels(func, args, kwargs, self._lookups[number])
            if func in _REORDER or (func is Tensor.__getitem__ and _picks(args[1])):
                number = None if number is None else _REORDERED
        if number is None:
            result = func(*args, **kwargs)
            is_own = leaves and all(t in self._leaves_of or not t.requires_grad for t in tensors)
            for tensor in (t for t in tensors_in([result, targets]) if is_own and t.requires_grad):
                self._leaves_of[tensor] = leaves
            return result
        has_positions = number != _REORDERED and func not in _CHANNELS_FIRST
        if (
            weights
            and self._by == "input"
            and has_positions
            and not any(t in self._leaves_of for t in targets)
        ):
            result = self._entering(func, args, kwargs, weights, leaves, self._lookups[number])
            result = result if targets or not isinstance(result, Tensor) else result.clone()
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in([result, targets]):
            self._lookup_of[tensor] = number
            self._leaves_of.pop(tensor, None)
        return result

    def _entering(
        self,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        weights: list[Tensor],
        leaves: frozenset[int],
        lookup: _Lookup,
    ) -> Any:
        """Aliases keep this use of a weight apart from its others."""
        aliases = {id(weight): weight.view_as(weight) for weight in weights}
        args, kwargs = map_tensors(lambda tensor: aliases.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.requires_grad and (shape := _gate_shape(result, lookup)):
            edge = get_gradient_edge(result)
            self.entries.append(_Entry(edge, weights, list(aliases.values()), leaves, lookup, shape))
        return result

    def _lookup(self, func: Func, args: Args, kwargs: Kwargs) -> int | None:
        """If the call looks up tokens, the number of that lookup."""
        if func is F.embedding:
            ids, table = args[:2]
        elif func is Tensor.__getitem__ and args[0] not in self._lookup_of:
            table, ids = args
        else:
            return None
        is_index = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.numel()
        if not (is_index and table.ndim == 2 and table.is_floating_point()):
            return None
        flat = ids.flatten().to(self.texts[0])
        # A loss may leave out the first token, and any number at the end.
        places = [(each.text, each.start) for each in self._lookups if each.rows * each.length == len(flat)]
        places = places if self._lookups else [(0, 0), (0, 1)]
        place = next(((n, at) for n, at in places if self.texts[n][at : at + len(flat)].equal(flat)), None)
        if place is None:  # a decoder's, unless it is of positions or types
            if self.table is None or table.shape != self.table.shape:
                return None
            if _torch.storage_key(table) != _torch.storage_key(self.table) and (flat.diff() == 1).all():
                return None
            place = len(self.texts), 0
            self.texts.append(flat.clone())
        self.table = table if self.table is None else self.table
        rows = 1 if len(flat) in ids.shape or not ids.ndim else len(flat) // ids.shape[-1]
        self._lookups.append(_Lookup(*place, rows, len(flat) // rows))
        return len(self._lookups) - 1

    def _noting_labels(self, func: Func, args: Args, kwargs: Kwargs, lookup: _Lookup) -> Args:
        if func in (F.cross_entropy, F.nll_loss) and args[1].ndim < args[0].ndim:
            labels = args[1].unsqueeze(min(args[1].ndim, 1))
        elif func in _GATHER and args and self.table is not None and args[0].shape[-1] == len(self.table):
            labels = operands(args, kwargs)[1]
            if labels.shape != (*args[0].shape[:-1], 1):
                return args
        else:
            return args
        if not args[0].requires_grad:
            return args
        self.predictions.append(_Prediction(logits := args[0].view_as(args[0]), labels, lookup))
        return (logits, *args[1:])


def _picks(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else [index]
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)


def _gate_shape(output: Tensor, lookup: _Lookup) -> list[int] | None:
    """None unless it is plain which axes are those of the positions. The last one is of features."""
    leading, count = list(output.shape[:-1]), lookup.rows * lookup.length
    if math.prod(leading) == count and (count in leading or leading == [lookup.rows, lookup.length]):
        return [*leading, 1]
    if lookup.rows == 1 and leading.count(count) == 1:
        return [size if size == count else 1 for size in leading] + [1]
    return None


class _Gate(NamedTuple):
    """`output` is computed from `leaves`. The gates, flattened, belong at `places` of a text."""

    output: Any
    gradient: Tensor
    shape: Sequence[int]
    leaves: Sequence[int]
    text: int
    places: Tensor
    entry: _Entry | None = None  # if only that call's use of them counts


class Positions:
    """Of `loss` on one example. `texts` has the ids that the model reads: its own, and any decoder's."""

    def __init__(self, loss: Loss, params: MarkedCall, example: Examples, by: By) -> None:
        if (ids := ids_in(example.whole())) is None:
            raise ValueError(
                "scores_by_token finds no token ids in the examples: neither input_ids, nor another tensor "
                "of integers. For other data, use token_scores."
            )
        count = len(params.marked)

        def run(given: list[Tensor]) -> tuple[Tensor, _Following]:
            following = _Following(ids.flatten().long(), given[:count], by)
            args = params.like_marked(given[:count]), *example.batch(given[count:], [0])
            return split_loss(following.around(lambda: loss(*args)), False)[0], following

        with torch.enable_grad():
            self._leaves = [tensor.detach().requires_grad_() for tensor in params.marked]
            value, found = guarded(run, [*self._leaves, *example.subset([0])], UNFUSED, refuse_draws=True)
        if found.table is None:
            raise ValueError(
                "scores_by_token needs a model that looks the example's token ids up in an embedding, and "
                "this one does not. Use token_scores."
            )
        self.texts = list(found.texts)
        if by == "input":
            self._gates = self._of_entries(value, list(found.entries))
        else:
            self._gates = self._of_predictions(value, list(found.predictions), len(found.table))

    def _of_entries(self, loss: Tensor, entries: list[_Entry]) -> list[_Gate]:
        if not entries:
            raise ValueError(
                'None of params acts on each token apart, so by="input" has nothing to split. Select layers '
                'before the pooling, or pass by="label".'
            )
        gradients = _gradients(loss, [entry.output for entry in entries])
        return [
            _Gate(e.output, g, e.gate_shape, sorted(e.leaves), e.lookup.text, e.lookup.places(g.device), e)
            for e, g in zip(entries, gradients, strict=True)
            if g is not None
        ]

    def _of_predictions(self, loss: Tensor, predictions: list[_Prediction], vocabulary: int) -> list[_Gate]:
        gates, leaves = [], list(range(len(self._leaves)))
        gradients = _gradients(loss, [prediction.logits for prediction in predictions])
        for (logits, labels, lookup), g in zip(predictions, gradients, strict=True):
            if g is None:
                continue
            counts = (g != 0).sum_to_size(labels.shape).flatten().bool()
            are_tokens = logits.numel() == labels.numel() * vocabulary
            if (places := self._labelled(lookup, labels.flatten(), counts, are_tokens)) is not None:
                gates.append(_Gate(logits, g, labels.shape, leaves, lookup.text, places))
        if not gates:
            raise ValueError(
                'by="label" needs a loss with a label for each token, which it gives to cross_entropy, '
                'nll_loss or gather. Pass by="input".'
            )
        return gates

    def _labelled(self, lookup: _Lookup, labels: Tensor, counts: Tensor, are_tokens: bool) -> Tensor | None:
        """The place of each label: the token that it is, or else the token that it was predicted at."""
        text, (width, odd) = self.texts[lookup.text], divmod(len(labels), lookup.rows)
        labels, counts, read = labels.to(text), counts.to(text.device), lookup.places(text.device)
        if odd:
            return None
        # From the end, since the loss may skip a prompt, and a tuned prompt comes before the tokens.
        ends = read.view(lookup.rows, -1)[:, -1:]
        last = (ends + torch.arange(1 - width, 1, device=text.device)).flatten()
        longer = torch.cat([text, labels[-1:]])  # the last token is predicted, and may never be read
        for places in [last] * (width != lookup.length) + [last + 1] if are_tokens else []:
            has_evidence = lookup.text > 0 or (places[counts] < len(text)).any() or not counts.any()
            if has_evidence and (places[counts] >= 0).all() and longer[places[counts]].equal(labels[counts]):
                self.texts[lookup.text] = longer if counts[-1] and places[-1] == len(text) else text
                return places.where(counts, 0)
        return read if width == lookup.length else None

    def shares(self, vector: Callable[[int], Tensor]) -> list[Tensor]:
        """A float64 for each token of each text, on the CPU. `vector` gives its part for a leaf's number."""
        found = [torch.zeros(len(text), dtype=torch.float64, device="cpu") for text in self.texts]
        for gate in self._gates:
            if (shares := self._through(gate, vector)) is not None:
                found[gate.text].index_add_(0, gate.places.cpu(), shares.flatten().cpu().double())
        return found

    @torch.enable_grad()
    def _through(self, gate: _Gate, vector: Callable[[int], Tensor]) -> Tensor | None:
        ones = gate.gradient.new_ones(tuple(gate.shape), requires_grad=True)
        pairs = [(gate.output, gate.gradient * ones)]
        if gate.entry:
            pairs = _pulled(pairs, gate.entry.aliases, gate.entry.weights)
        if not (pairs := _pulled(pairs, [self._leaves[n] for n in gate.leaves], gate.leaves)):
            return None
        return torch.autograd.grad([g for _, g in pairs], ones, [vector(n).to(g) for n, g in pairs])[0]


def _pulled(
    pairs: Sequence[tuple[Any, Tensor]], inputs: Sequence[Tensor], names: Sequence[Any]
) -> list[tuple[Any, Tensor]]:
    """From outputs and their gradients to the names and gradients of the inputs that they reach."""
    if not pairs:
        return []
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, inputs, grads, create_graph=True, allow_unused=True)
    return [(name, g.to_dense()) for name, g in zip(names, found, strict=True) if g is not None]


def _gradients(loss: Tensor, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
    if not (loss.requires_grad and inputs):
        return [None] * len(inputs)
    return torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
