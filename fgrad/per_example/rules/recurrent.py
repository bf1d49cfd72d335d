"""One direction of a recurrent layer, with one record for all its steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._factors.terms import Dense, Outer, Term, wide
from fgrad._kernels import recurrent
from fgrad._kernels.recurrent import State, Step
from fgrad._torch.calls import registers
from fgrad.per_example.tape import RULES, NoRule, Tape


@registers(RULES, recurrent.recurrent_layer)
def _layer(
    tape: Tape,
    step: Step,
    data: Tensor,
    sizes: list[int],
    first: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    backwards: bool,
) -> State:
    """Without it, each step takes the linear rule: as for projections, and sequences of several lengths."""
    is_projected = len(weights) % 2 == 1
    if is_projected or len(set(sizes)) != 1 or torch.is_autocast_enabled(data.device.type):
        raise NoRule
    w_ih, w_hh, b_ih, b_hh = weights if has_biases else (*weights, None, None)
    input_matrix, state_matrix, input_shift, state_shift = map(tape.plain, (w_ih, w_hh, b_ih, b_hh))
    x, state = tape.examples(data), tuple(map(tape.examples, first))

    # Zeros in the weight's graph, so that the shift gets the gates' gradient also beside a frozen bias.
    shift = state_matrix[:, :0].sum(1)
    shift = shift if state_shift is None else shift + state_shift
    if step in recurrent.ADD_PROJECTIONS:
        from_input = shifts = F.linear(x, input_matrix, shift if input_shift is None else shift + input_shift)
    else:
        from_input = F.linear(x, input_matrix, input_shift)
        shifts = shift.expand(from_input.shape)

    inputs = from_input.split(sizes, 1)
    own_shifts = None if shifts is from_input else shifts.split(sizes, 1)
    before: dict[int, Tensor] = {}
    after: dict[int, Tensor] = {}
    for time in range(len(sizes))[:: -1 if backwards else 1]:
        before[time] = state[0]
        from_state = F.linear(state[0], state_matrix)
        state = step(inputs[time], from_state + own_shifts[time] if own_shifts else from_state, state)
        after[time] = state[0]

    def weight_term(right: Callable[[], Tensor]) -> Callable[[Tensor], Term]:
        def make(g: Tensor) -> Term:
            values = right().conj()
            return Outer((g.shape[2], values.shape[2]), g, values)

        return make

    tape.record(from_input, (w_ih, weight_term(lambda: x)), (b_ih, _bias_term))
    tape.record(shifts, (w_hh, weight_term(lambda: _in_time(before))), (b_hh, _bias_term))
    return _in_time(after), *state


def _in_time(steps: dict[int, Tensor]) -> Tensor:
    return torch.cat([steps[time] for time in sorted(steps)], 1)


def _bias_term(g: Tensor) -> Term:
    return Dense.of(wide(g).sum(1))
