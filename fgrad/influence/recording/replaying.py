"""Taking recorded steps again, and comparing each with the recording."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._factors.terms import wide
from fgrad.errors import is_out_of_memory, summary
from fgrad.influence.recording.optimizers import follows_rule
from fgrad.influence.recording.replica import ReplayError, Replica
from fgrad.influence.recording.steps import (
    Edit,
    MicroBatch,
    State,
    Step,
    Update,
    buffers_of,
    sample_statistics,
)
from fgrad.tree.display import quoted

# Relative differences that are allowed. Where a step starts from the recorded parameters, only its own
# rounding counts. Other kernels or threads make a replay drift, which is bounded by the size of the updates.
ROUNDING, LOW_ROUNDING, DRIFT = 2e-4, 0.05, 0.1


class Trace(NamedTuple):
    """Of one step."""

    number: int
    state: State  # before it
    buffers: list[dict[str, Tensor]]  # before each later micro-batch
    gradients: dict[int, Tensor]  # before they are edited


def replay(
    replica: Replica, steps: range, keep: Callable[[Trace], None] | None = None, checks_rules: bool = False
) -> None:
    """From the checkpoint at the first step. The replica ends in the state after the last."""
    journal = replica.journal
    replica.load(replica.checkpoint(steps.start))
    start, is_exact = replica.sample(), True
    if steps:
        _compare_frozen(replica, start, journal.step(steps.start).sample)
    for number in steps:
        step, state = journal.step(number), replica.state() if keep else None
        buffers, gradients = _take(replica, number, step, is_exact, keep is not None, checks_rules)
        if keep and state:
            keep(Trace(number, state, buffers, gradients))
        sample = replica.sample()
        is_exact = torch.equal(sample, step.sample)
        if not is_exact:
            _compare_samples(replica, number, start, sample, step.sample)
        _compare_statistics(replica, number, step, is_exact)
    if steps and steps.stop in journal.starts:
        compare_states(replica, steps, replica.checkpoint(steps.start), replica.checkpoint(steps.stop))


def _take(
    replica: Replica, number: int, step: Step, is_exact: bool, is_kept: bool, checks_rules: bool
) -> tuple[list[dict[str, Tensor]], dict[int, Tensor]]:
    replica.enter(step)
    values, buffers = [], []
    for place, micro in enumerate(step.micro_batches):
        if is_kept and place:
            buffers.append(buffers_of(replica.model))
        values.append(_backward(replica, number, micro))
    gradients = {
        n: p.grad.to_dense().clone()
        for n, p in enumerate(replica.parameters)
        if is_kept and p.grad is not None
    }
    tolerance = DRIFT if not is_exact else LOW_ROUNDING if replica.is_low_precision else ROUNDING

    def inspect(update: Update) -> None:
        now = replica.norms(update)
        pairs = zip(values, step.micro_batches, strict=True)
        # Where rounding is no guide, the loss is the finer sign.
        has_drifted = not is_exact and any(
            abs(v - m.value) > LOW_ROUNDING * (abs(m.value) + abs(replica.scale(m))) for v, m in pairs
        )
        if has_drifted or not (now - update.norms).norm() <= tolerance * update.norms.clamp_min(0).norm():
            raise _other_gradient(replica, number, step, values, update, now)

    def take(optimizer: Any) -> None:
        if not checks_rules:
            optimizer.step()
        elif not follows_rule(optimizer, optimizer.step):
            raise unreproduced(
                number,
                f"{type(optimizer).__name__} does not step by the rule of the torch optimizer that it "
                "derives from, so fgrad cannot differentiate it. Train with that optimizer itself.",
            )

    replica.finish(step, inspect, take)
    _check_scale(replica, number, step)
    return buffers, gradients


def _backward(replica: Replica, number: int, micro: MicroBatch) -> float:
    try:
        return replica.backward(micro)
    except Exception as error:
        if isinstance(error, ReplayError) or is_out_of_memory(error):
            raise
        if replica.device.type != "cpu" and not replica.moves_batches:  # as loops do before the loss
            replica.moves_batches = True
            return _backward(replica, number, micro)
        raise unreproduced(
            number,
            f"the given loss fails with {summary(error)}. It gets the batch as the loader gave it, so it "
            "must cast and reshape it as the loop does.",
        ) from error


def _check_scale(replica: Replica, number: int, step: Step) -> None:
    """A factor that varies for no reason that fgrad knows may come from the examples."""
    if not step.updates:
        return
    edits = (e for e in step.events if isinstance(e, Edit) and e.kind == "scale")
    unscaled = math.prod(
        e.number for e in edits if not set(e.parameters).isdisjoint(step.updates[0].parameters)
    )
    for micro in step.micro_batches:
        scale, count = replica.scale(micro) * unscaled, len(step.micro_batches)
        first, first_count = replica.first_scale = replica.first_scale or (scale, count)
        if not any(math.isclose(scale, first * share, rel_tol=1e-5) for share in (1, first_count / count)):
            raise unreproduced(
                number,
                f"the loop multiplies the loss by {scale:.6g} here, and by {first:.6g} before. If that "
                "depends on the examples, as a count of tokens does, removing one would change it. Move the "
                "factor into the loss. The loop may divide by a constant, or by a step's number of batches.",
            )


def _compare_frozen(replica: Replica, now: Tensor, recorded: Tensor) -> None:
    changed = set(replica.sample.owners()[now != recorded].tolist()) - set(replica.trained)
    if changed:
        raise ReplayError(
            f'"{replica.names[min(changed)]}" is in no optimizer, but is not what it was in training. It '
            "must keep its value in the loop, and afterwards: merge adapters into a copy of the model. To "
            "open a recording, pass a model with the same frozen parameters."
        )


def _compare_statistics(replica: Replica, number: int, step: Step, is_exact: bool) -> None:
    misses = (sample_statistics(replica.batch_norms) - step.statistics).abs()
    variances = step.statistics[:, 1:]
    allowed = torch.cat([variances.sqrt(), variances], 1) * (
        1e-3 if is_exact and not replica.is_low_precision else DRIFT
    )
    if (is_off := (misses > allowed + 1e-6).any(1)).any():
        raise unreproduced(
            number,
            f'the running statistics of "{list(replica.batch_norms)[int(is_off.int().argmax())]}" were '
            "changed by a call of the model that no backward() followed. Make such calls in eval mode.",
        )


def _other_gradient(
    replica: Replica, number: int, step: Step, values: list[float], update: Update, now: Tensor
) -> Exception:
    if not update.norms.isfinite().all():
        return FloatingPointError(
            f"The gradient of step {number} was not finite in training. Its examples are "
            f"{step.indices[:16].tolist()}. The steps before it are in run.until({number})."
        )
    for value, micro in zip(values, step.micro_batches, strict=True):
        if math.isfinite(micro.value) and not math.isclose(value, micro.value, rel_tol=1e-5):
            return unreproduced(
                number,
                f"the loop descended a loss of {micro.value:.6g}, but the given loss is {value:.6g} on that "
                "batch. It must compute all that the loop does between drawing a batch and backward(), apart "
                "from a constant factor: penalties, augmentation and noise too. What it uses besides the "
                "model and the batch must stay as it was.",
            )
    place = int((now - update.norms).nan_to_num(math.inf).abs().argmax())
    sizes = [
        "no value" if norms[place] < 0 else f"norm {float(norms[place]):.6g}" for norms in (update.norms, now)
    ]
    name = replica.names[update.parameters[place]]
    return unreproduced(
        number,
        f'the loss is the same, but the gradient of "{name}" has {sizes[0]} in training and {sizes[1]} in '
        "the replay. The loop may change gradients only by clip_grad_norm_, clip_grad_value_ and a "
        "GradScaler, after the step's last backward(). To scale them, scale the loss.",
    )


def _compare_samples(replica: Replica, number: int, start: Tensor, now: Tensor, recorded: Tensor) -> None:
    owners = replica.sample.owners()
    # So that a small tensor whose gradient is rounding noise, which Adam magnifies, counts for little.
    sizes = torch.tensor([p.numel() for p in replica.parameters], device="cpu")
    weights = (sizes / owners.bincount(minlength=len(sizes)).clamp_min(1))[owners].sqrt()
    misses = ((now - recorded) * weights).nan_to_num(math.inf)
    rounding = _rounding(replica) * (recorded * weights).norm()
    if not misses.norm() <= DRIFT * ((recorded - start) * weights).norm() + rounding:
        name = replica.names[int(owners[misses.abs().argmax()])]
        raise unreproduced(number, f'the gradients agree, but "{name}" ends otherwise. {ONLY_THE_OPTIMIZER}')


ONLY_THE_OPTIMIZER = "Only the step() of the given optimizers may change the parameters, and their state."


def compare_states(replica: Replica, steps: range, first: State, recorded: State) -> None:
    """The replica has just taken these steps."""
    now, last = replica.state(), steps.stop - 1
    by_name = [{replica.names[n]: t for n, t in state.parameters.items()} for state in (now, recorded, first)]
    if name := _furthest(by_name, _rounding(replica)):
        raise unreproduced(
            last,
            f'since step {steps.start}, "{name}" has drifted from the recording by more than {DRIFT:.0%} of '
            f"the update. {ONLY_THE_OPTIMIZER} On a GPU, call torch.use_deterministic_algorithms(True).",
        )
    by_name = [{n: t for n, t in s.buffers.items() if t.is_floating_point()} for s in (now, recorded, first)]
    if name := _furthest(by_name, max(_rounding(replica), 1e-3)):
        raise unreproduced(
            last,
            f'the buffer "{name}" was changed outside of the loss, after step {steps.start}. Call '
            "model.eval() before you evaluate.",
        )
    by_name = [_moments(replica, state) for state in (now, recorded)]
    missing = sorted(by_name[0].keys() ^ by_name[1].keys())
    if name := missing[0] if missing else _furthest([*by_name, {}], 0.0):
        raise unreproduced(
            last,
            f"the optimizer's {quoted([name])} is not what that step left. To resume training, load the "
            "state of the optimizer too.",
        )


def _moments(replica: Replica, state: State) -> dict[str, Tensor]:
    pairs = ((n, name, value) for n, own in state.moments.items() for name, value in own.items())
    found = {
        f"{name} of {replica.names[n]}": v for n, name, v in pairs if isinstance(v, Tensor) and name != "step"
    }
    return {name: value for name, value in found.items() if value.any()}  # zeros are as good as none


def _furthest(tensors: Sequence[Mapping[str, Tensor]], rounding: float) -> str | None:
    """Of the replayed, the recorded and the earlier tensors: the one furthest off, if all are too far."""
    now, recorded, first = tensors
    misses, moves, sizes = {}, [], []
    for name in (name for name in recorded if name in now and now[name].shape == recorded[name].shape):
        target = wide(recorded[name].to(now[name].device).to_dense()).nan_to_num(0, 0, 0)
        misses[name] = float((wide(now[name].to_dense()).nan_to_num(0, 0, 0) - target).norm())
        is_kept = name in first and first[name].shape == target.shape
        moves.append(
            float((target - first[name].to(target).nan_to_num(0, 0, 0) if is_kept else target).norm())
        )
        sizes.append(float(target.norm()))
    is_close = math.hypot(*misses.values()) <= DRIFT * math.hypot(*moves) + rounding * math.hypot(*sizes)
    return None if is_close else max(misses, key=misses.__getitem__)


def _rounding(replica: Replica) -> float:
    return max(torch.finfo(replica.parameters[number].dtype).eps for number in replica.trained)


def unreproduced(step: int, reason: str) -> ReplayError:
    return ReplayError(f"Step {step} cannot be reproduced: {reason}")
