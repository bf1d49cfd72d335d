"""`record_trainer`. transformers is imported only here, and only once it is called."""

from __future__ import annotations

import collections
import functools
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgrad._dataset.group import Group
from fgrad._torch import trainer as private
from fgrad.errors import warn
from fgrad.influence.recording.conditions import functions_of
from fgrad.influence.recording.journal import Folder, Journal
from fgrad.influence.recording.keeper import Keeper
from fgrad.influence.recording.loaders import with_indices
from fgrad.influence.recording.loop import Loop, Loss, sharded
from fgrad.influence.recording.recorder import Recorder
from fgrad.influence.recording.run import Run
from fgrad.influence.recording.steps import MicroBatch, Step
from fgrad.influence.trainers import is_sharded, optimizer_of, require_trainer, stand_in
from fgrad.io.errors import PathLike
from fgrad.tree.core import describe

_REPLACED = ("get_train_dataloader", "get_batch_samples", "training_step", "compute_loss")


def record_trainer(
    trainer: Any,
    path: PathLike | None = None,
    *,
    smoothing: float = 1.0,
    group: Any = None,
    progress: bool = True,
) -> Run:
    """Record the training of a `transformers.Trainer`, so that you can ask what each example did to it.

    Call it before `trainer.train()`. Training does not change by a bit. Indices follow
    `trainer.train_dataset`, and queries are rows that its collator takes, such as a list of dicts or a
    `Dataset`. By default, scores explain the Trainer's loss on each query alone. A measure of your own is
    called as `measure(model, inputs)`. See :doc:`/docs/how-to/trainer-run`.

    >>> run = fgrad.influence.record_trainer(trainer)  # doctest: +SKIP
    >>> trainer.train()  # doctest: +SKIP
    >>> run.top_k(trainer.eval_dataset, k=5)  # doctest: +SKIP

    Args:
        trainer: The Trainer. A subclass may have its own `compute_loss`, which is replayed on a shallow copy
            of the Trainer.
        path: A folder for the recording. The same call opens it again, to score in a new process or to train
            on with `resume_from_checkpoint`. Without one, the recording lasts as long as the process.
        smoothing: How much Adam and its kin are smoothed in the derivative; 0 makes it exact. Training does
            not change, and you can set `run.smoothing` later.
        group: A `torch.distributed` process group whose ranks share out the queries and the reruns of
            `check`. Each rank gets the whole result.
        progress: Whether to show progress bars.

    Returns:
        A :class:`Run`, which fills as the Trainer trains. With `load_best_model_at_end`, it explains the best
        checkpoint.

    Note:
        FSDP, DeepSpeed, `nn.DataParallel` on several GPUs and streaming datasets are refused. The notes of
        :func:`record` and :class:`ReplayError` apply too.
    """
    require_trainer(trainer, "For any other loop, use record.")
    if is_sharded(trainer):
        raise sharded()
    if trainer.args.n_gpu > 1:
        raise ValueError(
            "This Trainer would use nn.DataParallel, whose threads draw in no fixed order. Make one GPU "
            "visible with CUDA_VISIBLE_DEVICES, or launch with torchrun."
        )
    if not hasattr(trainer.train_dataset, "__len__") or isinstance(
        trainer.train_dataset, torch.utils.data.IterableDataset
    ):
        raise TypeError(
            f"trainer.train_dataset is {describe(trainer.train_dataset)}, whose examples have no indices to "
            "give scores to. Pass a dataset with __getitem__ and __len__."
        )
    for earlier in [each for each in trainer.callback_handler.callbacks if isinstance(each, _Watch)]:
        earlier.leave()
    loop = _TrainerLoop(trainer, vars(trainer).get("compute_loss"))
    ranks = Group(torch.distributed.group.WORLD if trainer.args.world_size > 1 else None)
    journal, length = Journal() if path is None else Folder(path), len(trainer.train_dataset)
    recorder = Recorder(Keeper(loop, journal, lambda: length, ranks))
    run = Run(recorder, functools.partial(private.collator, trainer), 0, smoothing, group, progress)
    callback = importlib.import_module("transformers").TrainerCallback
    type("Recording", (_Watch, callback), {})(trainer, recorder).enter()
    return run


class _TrainerLoop(Loop):
    has_indices = True

    def __init__(self, trainer: Any, own_loss: Loss | None) -> None:
        """`own_loss` is a `compute_loss` that the user put on the instance."""
        super().__init__(trainer.model, None, own_loss or type(trainer).compute_loss)
        self._trainer, self._compute_loss = trainer, own_loss
        self.functions += functions_of(trainer.compute_loss_func)
        self.owners = [trainer]

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """A run that is opened again may never train."""
        self._given_optimizers = optimizer_of(self._trainer)
        return super().optimizers

    def prepare(self, model: nn.Module) -> nn.Module:
        private.prepare(self._trainer, model)
        return model

    def _stand_in(self, model: nn.Module, context: Mapping[str, Any]) -> Any:
        twin = stand_in(self._trainer, model, _REPLACED)
        vars(twin.state).update(context.get("state", {}))
        return twin

    def loss(self, model: nn.Module, batch: Any, context: dict[str, Any]) -> Tensor:
        twin, items = self._stand_in(model, context), context.get("items")
        items = items.to(twin.args.device) if isinstance(items, Tensor) else items
        loss: Tensor = (self._compute_loss or twin.compute_loss)(model, batch, num_items_in_batch=items)
        return loss

    def measure(self, model: nn.Module, query: Any, measure: Loss | None) -> Tensor:
        inputs = private.on_device(self._trainer, query)
        if measure is not None:
            return measure(model, inputs)
        twin = private.on_one_rank(self._stand_in(model, {}))
        items = private.count_items(twin, inputs) if twin.compute_loss_func else None
        loss: Tensor = (self._compute_loss or twin.compute_loss)(model, inputs, num_items_in_batch=items)
        return loss

    def contexts(self, step: Step, weights: Sequence[Tensor]) -> list[dict[str, Any]]:
        """The count of labels that all of a step's losses divide by is a sum over its examples too."""
        if all(micro.context["items"] is None for micro in step.micro_batches):
            return super().contexts(step, weights)
        counts = [self._counts(micro).to(own) for micro, own in zip(step.micro_batches, weights, strict=True)]
        ranks = torch.cat(
            [torch.full_like(own, micro.rank) for micro, own in zip(step.micro_batches, counts, strict=True)]
        )
        each, weighted = torch.cat(counts), torch.cat(list(weights)) * torch.cat(counts)

        def context(micro: MicroBatch) -> dict[str, Any]:
            items = float(micro.context["items"])
            pool = ranks >= 0 if math.isclose(items, float(each.sum())) else ranks == micro.rank
            if each[pool].count_nonzero() < 2 or not weighted[pool].any():  # no other example takes over
                return micro.context
            return micro.context | {"items": weighted[pool].sum() * (items / each[pool].sum())}

        return list(map(context, step.micro_batches))

    def _counts(self, micro: MicroBatch) -> Tensor:
        twin = private.on_one_rank(self._trainer)
        rows = (micro.batch.value([row]) for row in range(micro.batch.size))
        return torch.tensor([float(private.count_items(twin, row) or 0) for row in rows], device="cpu")


def unrecorded(trainer: Any) -> Any:
    """A stand-in without the methods that a recording has put on the Trainer."""
    watches = [each for each in trainer.callback_handler.callbacks if isinstance(each, _Watch)]
    twin = stand_in(trainer, trainer.model, _REPLACED if watches else ())
    vars(twin).update(watches[0]._own if watches else {})
    return twin


class _Watch:
    """A callback, and four methods that are put on the Trainer. Callbacks alone never see a batch."""

    def __init__(self, trainer: Any, recorder: Recorder) -> None:
        self._trainer, self._recorder = trainer, recorder
        self._originals = {name: getattr(trainer, name) for name in _REPLACED}
        self._own = {name: vars(trainer)[name] for name in _REPLACED if name in vars(trainer)}
        self._indices: collections.deque[Tensor] = collections.deque()
        self._current: Tensor | None = None
        self._plain_loader: Any = None
        self._dataset = trainer.train_dataset

    def enter(self) -> None:
        vars(self._trainer).update({name: getattr(self, f"_{name}") for name in _REPLACED})
        self._trainer.add_callback(self)

    def leave(self) -> None:
        self._recorder.stop()
        for name in _REPLACED:
            del vars(self._trainer)[name]
        vars(self._trainer).update(self._own)
        self._trainer.remove_callback(self)

    def _get_train_dataloader(self) -> Any:
        loader = self._originals["get_train_dataloader"]()
        if not (self._trainer.is_in_train and self._recorder.is_on):
            return loader
        self._plain_loader = loader
        return with_indices(loader)

    def _get_batch_samples(self, pairs: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        def batches() -> Iterator[Any]:
            for batch, indices in pairs:
                self._indices.append(indices.cpu())
                yield batch

        self._indices.clear()
        return self._originals["get_batch_samples"](
            pairs if self._plain_loader is None else batches(), *args, **kwargs
        )

    def _training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._current = self._indices.popleft() if self._indices else None
        try:
            return self._originals["training_step"](*args, **kwargs)
        finally:
            self._current = None

    def _compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (indices := self._current) is not None:
            state = {"global_step": self._trainer.state.global_step, "epoch": self._trainer.state.epoch}
            context = {
                "items": kwargs.get("num_items_in_batch"),
                "state": state,
                "epoch": int(state["epoch"] or 0),
            }
            self._recorder.on_batch(inputs, indices, 0, context)
        return self._originals["compute_loss"](model, inputs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        recorder = self._recorder
        if self._plain_loader is None:
            return
        self._trainer.callback_handler.train_dataloader = self._plain_loader
        if self._dataset is not self._trainer.train_dataset:
            return recorder.break_off("The Trainer has another train_dataset now. Record it anew.")
        # `model_init` makes a new model for each call, and training wraps the model.
        recorder.detach()
        recorder.keeper.restart(_TrainerLoop(self._trainer, self._own.get("compute_loss")))
        if state.global_step and not len(recorder.journal):
            warn(
                f"Training resumes at step {state.global_step}, and no recording of the steps before it is "
                "at path. Scores will tell only what examples did from here on."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recorder.end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        recorder, self._plain_loader = self._recorder, None
        recorder.detach()
        if recorder.is_on and args.load_best_model_at_end and state.best_model_checkpoint is not None:
            recorder.keeper.end_at_model()
