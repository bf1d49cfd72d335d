"""A list of torch's kernels as a Python function, without the steps that need not run each time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._torch.calls import Args, Kwargs, tensors_in

aten = torch.ops.aten

# Besides pointwise operators, these raise on no floating values, and so need not run if nothing uses them.
_NEVER_RAISE = (aten.sum, aten.mean, aten.mm, aten.bmm, aten.addmm, aten._log_softmax, aten._softmax)
_MOST_FOLDED = 2**12  # entries of a tensor that is made once, and kept


class Diverged(Exception):
    """The inputs lead to another shape, or to another value that Python has read."""


class Value(NamedTuple):
    """A tensor of a program. Those that share `memory` see each other's writes."""

    name: str
    memory: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    """`operator` is one of torch's, `view` or `Tensor.tolist`. Its arguments have values for tensors."""

    operator: Any
    args: Args
    kwargs: Kwargs
    reads: Sequence[Value]
    makes: Mapping[int, Value]  # by their places among the result's tensors
    expected: str | None = None  # the repr of a result that is no tensor
    writes: bool = False
    is_single: bool = True  # whether the result is one tensor

    def has_tag(self, *tags: torch.Tag) -> bool:
        return not set(tags).isdisjoint(getattr(self.operator, "tags", ()))

    @property
    def is_optional(self) -> bool:
        """Whether it has no effect but its result."""
        is_harmless = (
            self.has_tag(torch.Tag.pointwise) or getattr(self.operator, "overloadpacket", 0) in _NEVER_RAISE
        )
        is_harmless &= all(value.dtype.is_floating_point for value in self.reads)
        return self.operator is view or (
            bool(self.makes) and not self.writes and (is_harmless or not self.reads)
        )

    @property
    def may_change_shape(self) -> bool:
        """With the values of its operands. Only of the core operators do the tags tell for sure."""
        is_known = self.operator is view or self.has_tag(torch.Tag.pointwise, torch.Tag.core)
        return not is_known or self.has_tag(torch.Tag.dynamic_output_shape)


def view(base: Tensor, shape: Sequence[int], strides: Sequence[int], shift: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + shift)


class Program:
    """Called on tensors whose clones are laid out like `inputs`, it gives the outputs or raises.

    `changing` has the memory that is written to, by a step or by whoever gets the outputs.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        constants: Mapping[str, Tensor],
        steps: Sequence[Step],
        outputs: Sequence[Value],
        changing: Collection[int],
    ) -> None:
        self._inputs = inputs
        self._globals: dict[str, Any] = {"Diverged": Diverged, "tensors_in": tensors_in, **constants}
        self._names: dict[str, str] = {}  # of what is the same as something earlier
        calls = self._distinct(_needed(steps, outputs), changing)
        self.length = len(calls)
        returned = [self._text(value) for value in outputs]
        lines, used = [f"return [{', '.join(returned)}]"], set(returned)
        for step, call in reversed(calls):
            names = {self._text(value) for value in (*step.reads, *step.makes.values())}
            freed = sorted(name for name in names - used if name not in self._globals)
            lines[:0] = self._statements(step, call) + [f"del {', '.join(freed)}"] * bool(freed)
            used |= names
        exec("\n ".join([f"def run({', '.join(value.name for value in inputs)}):", *lines]), self._globals)
        self._run: Callable[..., list[Tensor]] = self._globals.pop("run")  # or they would hold each other

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, self._inputs, strict=True)
        return self._run(*(t if t.stride() == value.strides else t.clone() for t, value in pairs))

    def _distinct(self, steps: Sequence[Step], changing: Collection[int]) -> list[tuple[Step, str]]:
        """With the text of each call. Of tensors that never change, no copy or repetition is needed."""
        calls, earlier = [], dict[str, Step]()
        for step in steps:
            arguments = [
                *map(self._text, step.args),
                *(f"{k}={self._text(v)}" for k, v in step.kwargs.items()),
            ]
            call, made = f"{self._text(step.operator)}({', '.join(arguments)})", list(step.makes.values())
            is_pure = not step.has_tag(torch.Tag.nondeterministic_seeded) and not any(
                value.memory in changing for value in (*step.reads, *made)
            )
            if not (is_pure and made and step.is_single):
                calls.append((step, call))
            elif step.operator is aten.clone.default and step.reads[0].strides == made[0].strides:
                self._names[made[0].name] = self._text(step.reads[0])
            elif not step.reads and made[0].shape.numel() <= _MOST_FOLDED:
                self._globals[made[0].name] = step.operator(*step.args, **step.kwargs)
            elif earlier.setdefault(call, step) is step:
                calls.append((step, call))
            else:
                self._names[made[0].name] = earlier[call].makes[0].name
        return calls

    def _statements(self, step: Step, call: str) -> list[str]:
        if step.expected is not None:
            return [f"if repr({call}) != {step.expected!r}: raise Diverged"]
        if step.operator is view and not step.args[3]:
            [value] = step.makes.values()
            return [
                f"{value.name} = {self._text(step.reads[0])}.as_strided({list(value.shape)}, {value.strides})"
            ]
        if step.makes and step.is_single:
            lines = [f"{step.makes[0].name} = {call}"]
        else:
            picks = (f"{value.name} = results[{place}]" for place, value in step.makes.items())
            lines = [f"results = tensors_in([{call}])", *picks, "del results"] if step.makes else [call]
        for name, _, shape, strides, _ in step.makes.values() if step.may_change_shape else ():
            lines.append(f"if {name}.shape != {tuple(shape)} or {name}.stride() != {strides}: raise Diverged")
        return lines

    def _text(self, given: Any) -> str:
        if type(given) is Value:
            return self._names.get(given.name, given.name)
        if type(given) in (list, tuple, torch.Size):
            return f"[{', '.join(map(self._text, given))}]"
        if type(given) in (int, bool, type(None)):
            return repr(given)
        name = self._names.setdefault(f"{type(given)} {given!r}", f"object{len(self._names)}")
        self._globals[name] = given
        return name


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    needed, used = [], {value.name for value in outputs}
    for step in reversed(steps):
        if not step.is_optional or any(value.name in used for value in step.makes.values()):
            needed.append(step)
            used.update(value.name for value in step.reads)
    return needed[::-1]
