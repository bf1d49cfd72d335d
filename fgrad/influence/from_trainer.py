"""`from_trainer`: the objective of a `transformers.Trainer`, as the arguments of `fit`."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from fgrad._dataset.randomness import private_draws
from fgrad._dataset.rows import Collators
from fgrad._factors.terms import wide
from fgrad._objects.parts import Sealed
from fgrad._torch import trainer as private
from fgrad.errors import tolerating
from fgrad.influence.recording.trainer import unrecorded
from fgrad.influence.trainers import is_sharded, require_trainer, stand_in
from fgrad.nn.functional import Apply, make_functional
from fgrad.nn.inventory import State
from fgrad.tree.filters import FilterLike
from fgrad.tree.parts import merge

_SAMPLE = 256  # rows, among which to find a short and a long one


def from_trainer(
    trainer: Any, trainable: FilterLike | None = None
) -> tuple[TrainerLoss, State, DataLoader[Any]]:
    """Take the loss, the parameters and the data of a `transformers.Trainer`, for `fit` or `tracin`.

    The Trainer need not have trained in this process: you can make one around a saved model, with the dataset
    and the collator of its training. Neither it nor its model is changed. See
    :doc:`/docs/how-to/trace-a-fact`.

    >>> fitted = fgrad.influence.fit(*fgrad.influence.from_trainer(trainer))  # doctest: +SKIP
    >>> fitted.top_k(trainer.eval_dataset, k=5)  # doctest: +SKIP

    Args:
        trainer: The Trainer, with its `train_dataset`.
        trainable: A filter that selects the parameters to score through, such as `"**.mlp"`. The default is
            those that require grad, such as a peft adapter.

    Returns:
        The tuple `(loss, params, data)`.

        - `loss(params, inputs)` is the Trainer's `compute_loss`, with its label smoothing, its
          `compute_loss_func` or your subclass's own. The model runs in eval mode, though `compute_loss`
          itself finds `model.training` true. `loss.outputs(params, inputs)` calls the model, for a `measure`
          of your own. Such a measure gets each row alone, unpadded, and the rows need no labels.
        - `params` are copies of the selected parameters. All other tensors are shared with the model, so it
          is an error to change them later.
        - `data` is the Trainer's loader, with its collator and without the columns that the model does not
          take. Indices follow `train_dataset`, and queries are rows like its own.

    Raises:
        ValueError: The Trainer runs under FSDP or DeepSpeed, has `compute_loss` or `training_step` set on the
            instance, or has a `training_step` that changes the inputs or calls the model itself.

    Note:
        - Weight decay, clipping and the schedule belong to the optimizer and are not in the loss. The damping
          stands in for them. :func:`record_trainer` follows all three.
        - Mixed precision is off, since gradients in float16 underflow without the Trainer's scaler. To turn
          it on, call `fit` under `torch.autocast`.
        - A collator that masks at random gives each example one fixed mask.
        - If padding on the left would change the loss of a short text among the first 256, the collator pads
          on the right.
        - A query is refused if the collator would replace its own `labels` or mask. Pass such queries as a
          `DataLoader` with another collator.
    """
    require_trainer(trainer, "For any other loop, write the loss with fgrad.nn.make_functional.")
    if is_sharded(trainer):
        raise ValueError(
            "Under FSDP or DeepSpeed, no process holds all of the parameters. Load the trained model into a "
            "Trainer without them, and pass that."
        )
    if trainer.train_dataset is None:
        raise ValueError("The Trainer has no train_dataset. Give it the one that the model was trained on.")
    twin = private.on_one_rank(unrecorded(trainer))
    if type(twin.label_smoother) is importlib.import_module("transformers.trainer_pt_utils").LabelSmoother:
        twin.label_smoother = _Smoother(twin.label_smoother.epsilon, twin.label_smoother.ignore_index)
    apply, params, frozen = make_functional(trainer.model, trainable, copy=False)
    if not params:
        raise ValueError(
            "No parameter of the model requires grad. Load a peft adapter with is_trainable=True, or select "
            'parameters, as in trainable="**.mlp".'
        )
    data = _loader(twin)
    _check_own_methods(twin, data)
    loss = TrainerLoss(apply.using(train=False), frozen, _Compute(twin))
    collate = data.collate_fn
    if getattr(getattr(twin.data_collator, "tokenizer", None), "padding_side", None) == "left":
        collate = _without_effect_of_padding(twin, functools.partial(loss, params), data)
    if data.batch_sampler is not None:
        data.collate_fn = Collators(collate, data.collate_fn)
    return loss, {name: tensor.clone() for name, tensor in params.items()}, data


class TrainerLoss:
    """`frozen` shares the model's memory."""

    def __init__(self, apply: Apply, frozen: State, compute: _Compute) -> None:
        self.apply, self.frozen, self.compute = apply, frozen, compute

    def __call__(self, params: State, inputs: Mapping[str, Any]) -> Tensor:
        loss: Tensor = self.apply.using(method=self.compute)(merge(params, self.frozen), dict(inputs))
        return loss

    def outputs(self, params: State, inputs: Mapping[str, Any]) -> Any:
        return self.apply.using(method=_outputs)(merge(params, self.frozen), dict(inputs))

    def __repr__(self) -> str:
        return f"The loss of a {type(self.compute.trainer).__name__}, as loss(params, inputs)"


def _outputs(model: nn.Module, inputs: dict[str, Any]) -> Any:
    private.without_autocast(model)
    return model(**inputs)


class _Compute(Sealed):
    """Calls `compute_loss` on a private model. It is sealed, since a Trainer leads to all of its data."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def __call__(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        private.without_autocast(model)
        # A `compute_loss` that asks must hear that this is training, while forward runs in eval mode.
        model.training = True
        model.register_forward_pre_hook(_to_eval, prepend=True)
        model.register_forward_hook(_to_training)
        twin = stand_in(self.trainer, model)
        items = private.count_items(twin, inputs)
        loss: Tensor = twin.compute_loss(model, inputs, num_items_in_batch=items)
        return loss


def _to_eval(model: nn.Module, *_: Any) -> None:
    model.eval()


def _to_training(model: nn.Module, *_: Any) -> None:
    model.training = True


class _Smoother(NamedTuple):
    """The value of transformers' `LabelSmoother` as a standard loss, whose curvature has a closed form."""

    epsilon: float
    ignore_index: int

    def __call__(
        self, output: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        if shift_labels:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        total = F.cross_entropy(
            wide(logits.flatten(0, -2)),
            labels.flatten(),
            ignore_index=self.ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            label_smoothing=self.epsilon,
        )
        return total if num_items_in_batch is None else total / num_items_in_batch


def _loader(trainer: Any) -> DataLoader[Any]:
    twin = copy.copy(trainer)
    twin.args, twin.accelerator = copy.copy(twin.args), copy.copy(twin.accelerator)
    twin.accelerator.prepare = lambda loader: loader  # fgrad deals out and moves the batches itself
    if getattr(twin.args, "train_sampling_strategy", "sequential") != "sequential":
        twin.args.train_sampling_strategy = "random"  # the others have the same examples, in fixed batches
    loader: DataLoader[Any] = copy.copy(twin.get_train_dataloader())
    columns = getattr(loader.collate_fn, "signature_columns", None)
    if columns is not None and not isinstance(loader.dataset, IterableDataset):
        vars(loader)["dataset"] = _Columns(loader.dataset, columns)
    return loader


def _without_effect_of_padding(trainer: Any, loss: Callable[[Any], Tensor], data: DataLoader[Any]) -> Any:
    """The collate function, which pads on the right if only that leaves a text's loss as it is alone.

    On the left, padding predicts the first token, and shifts learnt positions.
    """
    twin = copy.copy(trainer)
    twin.data_collator = collator = copy.copy(twin.data_collator)
    collator.tokenizer = copy.copy(collator.tokenizer)
    collator.tokenizer.padding_side = "right"
    left, right = data.collate_fn, _loader(twin).collate_fn

    def of_first(collate: Callable[[Any], Any], rows: list[Any]) -> float:
        draws.seed(0)
        batch = private.on_device(trainer, dict(collate(copy.deepcopy(rows))))
        return float(loss({name: x[:1] if isinstance(x, Tensor) else x for name, x in batch.items()}))

    dataset: Any = data.dataset
    with private_draws("the dataset") as draws, torch.no_grad(), tolerating():
        is_stream = isinstance(dataset, IterableDataset)
        every = dataset if is_stream else (dataset[index] for index in range(len(dataset)))
        short, *_, long = sorted(itertools.islice(every, _SAMPLE), key=lambda row: len(row["input_ids"]))
        effects = [abs(of_first(side, [short, long]) - of_first(side, [short])) for side in (left, right)]
        if effects[0] > 10 * effects[1]:
            return right
    return left


class _Columns:
    """The rows without the columns that the collator drops, so that queries need not have them."""

    def __init__(self, rows: Any, names: Container[str]) -> None:
        self.rows, self._names = rows, names

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self._kept(self.rows[index])

    def __getitems__(self, indices: list[int]) -> list[Any]:
        at_once = getattr(self.rows, "__getitems__", None)
        return list(map(self._kept, at_once(indices) if at_once else (self.rows[n] for n in indices)))

    def _kept(self, row: Any) -> Any:
        return {name: row[name] for name in row if name in self._names} if isinstance(row, dict) else row


def _check_own_methods(twin: Any, data: DataLoader[Any]) -> None:
    for name in ("compute_loss", "training_step"):
        if name in vars(twin):
            raise ValueError(
                f"trainer.{name} was set on the instance, so it would not see the model that fgrad gives it. "
                "Define it in a subclass of Trainer."
            )
    base = importlib.import_module("transformers").Trainer
    if type(twin).training_step is not base.training_step and not _passes_on(twin, base, data):
        raise ValueError(
            f"{type(twin).__name__}.training_step does more than pass its inputs on to Trainer's, so "
            "compute_loss is not the whole objective. Move that into compute_loss, or use record_trainer."
        )


def _passes_on(trainer: Any, base: type, data: DataLoader[Any]) -> bool:
    """Whether a `training_step` leaves the loss to `base`. It is tried with a model that cannot be called."""
    calls: list[Any] = []

    def step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(inputs)
        return torch.zeros((), device="cpu")

    end = type("End", (base,), {"training_step": step})
    twin = stand_in(trainer, nn.Module())
    with tolerating(), private_draws("the dataset"):
        twin.__class__ = type("Trial", (type(trainer), end), {})
        inputs = dict(next(iter(data)))
        twin.training_step(twin.model, copy.deepcopy(inputs), None)
        if len(calls) != 1 or calls[0].keys() != inputs.keys():
            return False
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        return all(calls[0][name].cpu().equal(value.cpu()) for name, value in tensors.items())
    return False
