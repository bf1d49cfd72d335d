"""`record`, for a loop that the user wrote."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_callable
from fgrad._dataset.group import Group
from fgrad.influence.recording.journal import Folder, Journal
from fgrad.influence.recording.keeper import Keeper
from fgrad.influence.recording.loaders import Numbered
from fgrad.influence.recording.loop import Loop, Loss
from fgrad.influence.recording.recorder import Recorder
from fgrad.influence.recording.run import Run
from fgrad.io.errors import PathLike


def record(
    model: nn.Module,
    optimizer: Any,
    loader: Iterable[Any],
    loss: Loss,
    path: PathLike | None = None,
    *,
    smoothing: float = 1.0,
    in_axes: Axes = 0,
    group: Any = None,
    progress: bool = True,
) -> Run:
    """Record a training loop as it is. Its one change is to take the batches from `run.loader`.

    `loss(model, *batch)` is what the loop descends, and `optimizer` is one of torch's, or a list of them.
    With `path`, the recording goes to that folder, and the same call opens it again. `smoothing` is that of
    Adam and its kin on the way back. The ranks of `group` share out the queries.

    >>> model, x = torch.nn.Linear(1, 1), torch.randn(12, 1)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> loader = torch.utils.data.DataLoader(x, 4, shuffle=True)
    >>> def loss(model, x):
    ...     return (model(x) - x).square().mean()
    >>> run = fgrad.influence.record(model, optimizer, loader, loss)
    >>> for batch in run.loader:
    ...     optimizer.zero_grad()
    ...     loss(model, batch).backward()
    ...     optimizer.step()
    >>> run.scores(x[:2]).shape
    torch.Size([2, 12])
    """
    check_callable(loss)
    loop, numbered = Loop(model, optimizer, loss), Numbered(loader, in_axes)
    loop.has_indices = isinstance(loader, DataLoader) and numbered.length > 0  # before any is remembered
    loop.check()
    ranks = Group(model.process_group if isinstance(model, nn.parallel.DistributedDataParallel) else None)
    journal = Journal() if path is None else Folder(path)
    numbered.remember(
        micro.batch for number in range(len(journal)) for micro in journal.step(number).micro_batches
    )
    recorder = Recorder(Keeper(loop, journal, lambda: numbered.length, ranks))
    run = Run(recorder, lambda: getattr(loader, "collate_fn", None), in_axes, smoothing, group, progress)
    run.loader = _Loader(loader, numbered, recorder, in_axes)
    recorder.attach()
    return run


class _Loader:
    """The user's loader, whose batches are noted as they are drawn."""

    def __init__(self, loader: Any, numbered: Numbered, recorder: Recorder, in_axes: Axes) -> None:
        self._loader, self._numbered, self._recorder, self._in_axes = loader, numbered, recorder, in_axes

    def __iter__(self) -> Iterator[Any]:
        # Not a generator itself: a DataLoader draws its seed when it is asked for an iterator.
        return self._noted(iter(self._numbered))

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        with self._recorder.reading():
            for value, indices in batches:
                self._recorder.on_batch(value, indices, self._in_axes, {})
                yield value

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
