"""Recurrent layers as linear layers and gates, which every transform understands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fgrad._torch.calls import Func, tensors_in

State = tuple[Tensor, ...]
# (the input's projection, the state's projection, the state) -> the new state
Step = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_state).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (input_reset, input_keep, input_new) = from_input.chunk(3, -1)
    (state_reset, state_keep, state_new) = from_state.chunk(3, -1)
    new = (input_new + (input_reset + state_reset).sigmoid() * state_new).tanh()
    return (new + (input_keep + state_keep).sigmoid() * (state[0] - new),)


def _tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def _relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


# These use only the sum of the two projections.
ADD_PROJECTIONS = (_lstm, _tanh, _relu)


def _cell(
    step: Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _as_state(hx)
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if len(state) == 1 else state


class Call(NamedTuple):
    """The arguments of `torch.lstm` and its kin, for padded and packed input alike."""

    input: Tensor
    batch_sizes: Tensor | None
    hx: Tensor | Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def parse(cls, args: Sequence[Any]) -> Call:
        is_padded = isinstance(args[3], bool)
        return cls(args[0], None, *args[1:]) if is_padded else cls(*args)


def _layers(step: Step, *args: Any) -> State:
    call = Call.parse(args)
    if call.batch_sizes is None:
        padded = call.input.transpose(0, 1) if call.batch_first else call.input
        sizes, data = [padded.shape[1]] * len(padded), padded.flatten(0, 1)
    else:
        sizes, data = call.batch_sizes.tolist(), call.input

    directions = 2 if call.bidirectional else 1
    per_direction = len(call.weights) // (call.num_layers * directions)
    finals = []
    for layer in range(call.num_layers):
        if layer and call.dropout and call.train:
            data = F.dropout(data, call.dropout)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = call.weights[index * per_direction : (index + 1) * per_direction]
            first = tuple(part[index] for part in _as_state(call.hx))
            output, *final = recurrent_layer(
                step, data, sizes, first, weights, call.has_biases, bool(direction)
            )
            outputs.append(output)
            finals.append(final)
        data = torch.cat(outputs, -1) if call.bidirectional else outputs[0]

    if call.batch_sizes is None:
        data = data.unflatten(0, (len(sizes), sizes[0]))
        data = data.transpose(0, 1) if call.batch_first else data
    return data, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def recurrent_layer(*args: Any) -> State:
    """`sweep` as one torch call, so that it can have a rule."""
    tensors = tensors_in(args)
    if not has_torch_function(tensors):
        return sweep(*args)
    result: State = handle_torch_function(recurrent_layer, tensors, *args)
    return result


def sweep(
    step: Step,
    data: Tensor,
    sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    backwards: bool,
) -> State:
    """One direction of one layer: its output, then its last state.

    `data` holds `sizes[t]` rows for step t: the sequences still running.
    """
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
    steps = list(zip(F.linear(data, w_ih, b_ih).split(sizes), sizes, strict=True))
    outputs = []
    for from_input, size in reversed(steps) if backwards else steps:
        running = state if size == sizes[0] else tuple(part[:size] for part in state)
        new = step(from_input, F.linear(running[0], w_hh, b_hh), running)
        if rest:
            new = (F.linear(new[0], rest[0]), *new[1:])
        outputs.append(new[0])
        if size == sizes[0]:
            state = new
        else:
            state = tuple(torch.cat([part, old[size:]]) for part, old in zip(new, state, strict=True))
    return torch.cat(outputs[::-1] if backwards else outputs), *state


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


_STEPS: dict[str, Step] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
LAYERS: dict[Func, Func] = {getattr(torch, name): functools.partial(_layers, f) for name, f in _STEPS.items()}
CELLS: dict[Func, Func] = {
    getattr(torch, f"{name}_cell"): functools.partial(_cell, f) for name, f in _STEPS.items()
}
