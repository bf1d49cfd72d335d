"""The questions that `Fitted`, `Index` and `Unrolled` all answer, from scores that arrive in pieces."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.arguments import require_counts
from fgrad._core.results import Loss
from fgrad._dataset.entry import joint
from fgrad._dataset.group import Group
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Scale
from fgrad.influence.queries import Reduction
from fgrad.influence.ranking import Ranking, overview
from fgrad.tree.core import describe
from fgrad.tree.display import counted


class TopK(NamedTuple):
    """The result of `top_k`, a named tuple `(values, indices)`.

    >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
    >>> fitted.top_k(torch.tensor([[5.0, 3.0, 7.0]]), k=1).indices
    tensor([[2]])

    Attributes:
        values: The scores, `(Q, k)`, with the most extreme first.
        indices: The indices of their training examples in the dataset, `(Q, k)`.
    """

    values: Tensor
    indices: Tensor

    def table(
        self, texts: Any = None, *, queries: Any = None, tokenizer: Any = None, **columns: Any
    ) -> Ranking:
        """Put these results beside their texts, as a table to read or to turn into a `DataFrame`.

        >>> top = fgrad.influence.TopK(torch.tensor([[7.0, 5.0]]), torch.tensor([[2, 0]]))
        >>> top.table(["red", "green", "blue"], queries=["The sky is"], source="abc")
        query 0: The sky is
        rank  index  score  source  text
        1     2      +7     c       blue
        2     0      +5     a       red

        Args:
            texts: An entry for each training example: a list, a column of a dataset, or rows with a `"text"`
                column. With a `tokenizer`, it may be the training data itself.
            queries: An entry for each query, in the same forms.
            tokenizer: What decodes the `input_ids` of `texts` and `queries`.
            **columns: Further columns with an entry for each training example, such as labels or sources.

        Returns:
            A :class:`Ranking`.
        """
        return Ranking(self.values, self.indices, texts, queries, tokenizer, columns)

    def __repr__(self) -> str:
        plain = f"TopK(values={self.values!r}, indices={self.indices!r})"
        return plain if plain.count("\n") < 10 or not self._are_results() else repr(overview(*self))

    def _repr_html_(self) -> str | None:
        return overview(*self)._repr_html_() if self._are_results() else None

    def _are_results(self) -> bool:
        """As a tree, it may have been mapped to anything."""
        return all(isinstance(part, Tensor) and part.ndim == 2 for part in self)


class Columns(NamedTuple):
    """This rank's part of the scores of Q queries."""

    empty: Tensor  # (Q, 0), of the scores' dtype and device
    parts: Iterable[tuple[int, Tensor]]  # the position of a first example and (Q, B), in rising order


class Scorer:
    """A subclass gives `_columns` and `_sampling`, and `_group` if ranks share the work."""

    _group = Group()

    @property
    def _sampling(self) -> Sampling:
        """Of the N examples. Its length is 0 for a stream that has not been read yet."""
        raise NotImplementedError

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        """For each group of queries in turn."""
        raise NotImplementedError

    def _length(self) -> int:
        """N, even if that takes a pass."""
        return self._sampling.length

    def _estimated(self) -> contextlib.AbstractContextManager[Scale]:
        """Inside, the columns may lack a factor, which is known at the end."""
        return contextlib.nullcontext(Scale())

    @joint
    def scores(self, queries: Any, measure: Loss | None = None, *, reduction: Reduction = None) -> Tensor:
        """Score every training example for every query.

        A positive score means that the measurement would rise without the example. If the measurement is a
        loss, the example helped.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.scores(torch.tensor([[3.0, 4.0]]), measure=lambda w, x: -x[0] @ w)
        tensor([[-3., -4.]])

        Args:
            queries: The Q examples to explain, in any form of :doc:`/docs/reference/data`.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            The scores, `(Q, N)`, or `(1, N)` with a reduction.
        """
        return self._matrix(self._columns(queries, measure, reduction))

    @joint
    def top_k(
        self,
        queries: Any,
        k: int,
        measure: Loss | None = None,
        *,
        largest: bool = True,
        reduction: Reduction = None,
    ) -> TopK:
        """Find the training examples with the highest scores for each query.

        Equal scores go by index. A fit compares all N examples without holding the `(Q, N)` scores, unless
        its loader's sampler skips or reorders examples.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> fitted.top_k(torch.tensor([[5.0, 3.0, 7.0]]), k=2)
        TopK(values=tensor([[7., 5.]]), indices=tensor([[2, 0]]))

        Args:
            queries: The Q examples to explain, in any form that data takes.
            k: How many examples to give for each query.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            largest: `False` gives the lowest scores. For a loss, those are the most harmful examples.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A :class:`TopK` of `(values, indices)`, both `(Q, k)`.
        """
        _check_k(k, self._sampling.length)
        groups = self._columns(queries, measure, reduction)
        if self._sampling.order is not None:  # its passes are not in the order of the indices
            return _best([_numbered(0, self._matrix(groups))], k, largest)
        with self._estimated() as scale:
            values, indices = zip(*(self._best(columns, k, largest) for columns in groups), strict=True)
        _check_k(k, self._sampling.length)  # the length of a stream is known only now
        return TopK(torch.cat(values) * scale.value, torch.cat(indices))

    @joint
    def group_effect(
        self, queries: Any, groups: Any, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """Predict how each query's measurement changes if a whole group of training examples is removed.

        The effect is the sum of the group's scores. That understates the effect of a large group of similar
        examples.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> fitted.group_effect(torch.tensor([[5.0, 3.0, 7.0]]), [[0, 1], [2]])
        tensor([[8., 7.]])

        Args:
            queries: The Q examples to explain, in any form that data takes.
            groups: A list of G groups. Each is a list of training indices, N booleans, or N floats that say
                which fraction of each example's weight is removed.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            The effects, `(Q, G)`.
        """
        length = self._length()
        masks = self._sampling.taken(removed_fractions(groups, length))

        def effects(columns: Columns) -> Tensor:
            total = columns.empty.new_zeros(len(columns.empty), len(masks))
            for start, scores in columns.parts:
                total += scores @ masks[:, start : start + scores.shape[1]].T.to(scores)
            return self._group.sum(total)

        with self._estimated() as scale:
            found = torch.cat(list(map(effects, self._columns(queries, measure, reduction))))
        return found.mul_(scale.value)

    def _matrix(self, groups: Iterable[Columns]) -> Tensor:
        """All rows, in the order of the indices. The last axis is N."""
        with self._estimated() as scale:
            rows = list(map(self._joined, groups))
        found = self._sampling.placed(rows[0] if len(rows) == 1 else torch.cat(rows, -2))
        return found if scale.value == 1 else found.mul_(scale.value)

    def _joined(self, columns: Columns) -> Tensor:
        parts = columns.parts if self._sampling.length else list(columns.parts)
        whole = columns.empty.new_zeros(*columns.empty.shape[:-1], self._sampling.size)
        for start, scores in parts:
            whole[..., start : start + scores.shape[-1]] = scores
        return self._group.sum(whole)

    def _best(self, columns: Columns, k: int, largest: bool) -> TopK:
        best = _numbered(0, columns.empty)
        for start, scores in columns.parts:
            best = _best([best, _numbered(start, scores)], k, largest)
        if self._group.size == 1:
            return best
        gathered = self._group.gather([part.cpu() for part in best])
        values, indices = (
            torch.cat(parts, 1).to(best.values.device) for parts in zip(*gathered, strict=True)
        )
        order = indices.argsort(dim=1)
        return _best([TopK(values.gather(1, order), indices.gather(1, order))], k, largest)


def _numbered(start: int, scores: Tensor) -> TopK:
    return TopK(scores, torch.arange(start, start + scores.shape[1], device=scores.device).expand_as(scores))


def _best(candidates: list[TopK], k: int, largest: bool) -> TopK:
    values, indices = (
        candidates[0] if len(candidates) == 1 else map(torch.hstack, zip(*candidates, strict=True))
    )
    # topk would break ties in a way that depends on the batch size.
    order = values.argsort(dim=1, descending=largest, stable=True)[:, :k]
    return TopK(values.gather(1, order), indices.gather(1, order))


def _check_k(k: int, length: int) -> None:
    require_counts(k=k)
    if 0 < length < k:
        raise ValueError(f"k is {k}, but data has {counted(length, 'example')}. Lower k.")


def removed_fractions(groups: Any, size: int) -> Tensor:
    """(G, N). Booleans, unless a group has fractions."""
    masks = [removed_fraction(f"Group {number}", group, size) for number, group in enumerate(groups)]
    if not masks:
        raise ValueError("groups is empty. Pass at least one group of training indices.")
    return torch.stack(masks)


def removed_fraction(name: str, group: Any, size: int) -> Tensor:
    listed = sorted(group) if isinstance(group, (set, frozenset)) else group
    members = torch.as_tensor(listed, device="cpu").detach()
    if members.shape == (size,) and members.dtype == torch.bool:
        return members
    if members.shape == (size,) and members.is_floating_point() and members.isfinite().all():
        return torch.as_tensor(listed, dtype=torch.float64, device="cpu").detach()
    are_indices = not (members.is_floating_point() or members.dtype == torch.bool) or not members.numel()
    if members.ndim != 1 or not are_indices or ((members < 0) | (members >= size)).any():
        raise ValueError(
            f"{name} must be a list of indices from 0 to {size - 1}, or {size} booleans or finite fractions, "
            f"but is {describe(members)}. For a single group, pass [group]."
        )
    if len(members.unique()) < len(members):
        raise ValueError(f"{name} repeats an index. If it is a mask, give it the dtype bool.")
    return torch.zeros(size, dtype=torch.bool, device="cpu").index_fill_(0, members.long(), True)
