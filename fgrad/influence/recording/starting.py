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
    """Record your own training loop, so that you can ask what each example did to the model.

    Call it before training, and take the batches from `run.loader`. Training does not change by a bit. See
    :doc:`/docs/how-to/own-loop`.

    The loop may:

    - accumulate gradients, and divide the loss by a constant or by the step's number of batches;
    - call `clip_grad_norm_` or `clip_grad_value_`, and use autocast and a `GradScaler`;
    - pass a closure to `step`, skip batches, and evaluate in between;
    - use any scheduler and parameter groups, and freeze or add parameters;
    - anneal plain numbers in variables that the loss names, or in their attributes or those of modules;
    - augment and mask at random in the loader.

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

    Args:
        model: One module with everything that is trained. It may be compiled, or wrapped in
            `DistributedDataParallel`.
        optimizer: torch's SGD, Adam, AdamW, NAdam, RAdam, RMSprop, Adagrad, Adadelta, Adafactor or Muon,
            fused or not. Pass a list if the loop steps several.
        loader: A `DataLoader`, whose dataset gives the examples their indices. In a list of batches or a
            stream, they are numbered as they first arrive. Put a wrapper such as `tqdm` around `run.loader`.
        loss: `loss(model, *batch)`, or `loss(model, batch)` if a batch is a dict or one tensor. It does all
            that happens between drawing a batch and `backward()`.
        path: A folder to which each step is written as it is taken. Without one, the recording lasts as long
            as the process, in memory up to 1 GiB and in temporary files beyond.
        smoothing: How much Adam and its kin are smoothed in the derivative; 0 makes it exact. Training does
            not change, and you can set `run.smoothing` later.
        in_axes: The axis of the examples in each part of a batch, as for `fit`.
        group: A `torch.distributed` process group whose ranks share out the queries and the reruns of
            `check`. Each rank gets the whole result.
        progress: Whether to show progress bars.

    Returns:
        A :class:`Run`, which fills as you train.

    Raises:
        ReplayError: During training, if fgrad cannot reproduce a step. :class:`ReplayError` lists what a loop
            must not do.

    Note:
        With `path`, the same call opens the recording again.

        - To score in a new process, the model needs its frozen parameters, but need not be trained.
        - To resume training, load your checkpoint of the model and the optimizer, and train. The recording
          goes on from the step that the model is at, and later files move to a folder `replaced-1`. If the
          model is at no recorded step, the first step raises an error and the folder is left alone.
        - To resume scoring that was killed, make the same call. It repeats at most the steps between two
          checkpoints.
        - If the disk fills up, there is a warning, and the rest is kept for this process alone.

        Under `DistributedDataParallel`, every rank makes the same call. Each step's batches are sent to all
        ranks, and rank 0 writes the folder, which all must be able to read. One process can open it later.
        FSDP, DeepSpeed and `nn.DataParallel` on several GPUs are refused. So are a loader's subclass with its
        own `__iter__`, and persistent workers that have already started.

        Checking the first steps takes memory for a second copy of the trained parameters, their gradients and
        the optimizer's state. Frozen parameters are copied only up to 1 GiB and on the CPU. Others must keep
        their values, so merge adapters into a copy of the model.

        The loss runs again in each replay, and your collator is called a few more times. What they append to
        a list is taken back, but what they print or write is not.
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
