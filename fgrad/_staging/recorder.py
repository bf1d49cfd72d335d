"""One run of a function as a list of torch's kernels, which can run again on other inputs.

Tensors are known by their memory and strides. So a chain of views costs at most one step, and no way of
aliasing a tensor gets past the recorder.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fgrad import _torch
from fgrad._staging.program import Program, Step, Value, view
from fgrad._torch import dispatch
from fgrad._torch.calls import Args, Kwargs, map_tensors, operands, tensors_in

aten = torch.ops.aten

# These change strides alone. They are most of all calls, and need no look.
_STRIDED_VIEWS = frozenset([aten.view.default, aten.detach.default, aten.expand.default, aten.t.default]) | {
    aten.unsqueeze.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.transpose.int,
    aten.permute.default,
}
_MOVE_MEMORY = (aten.set_, aten.resize_, aten.resize_as_)


def _reading(tensor: Tensor) -> tuple[int, torch.dtype, bool, bool]:
    """Its memory, and how it reads that. Tensors that agree in this are strided views of each other."""
    return _torch.storage_key(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


class Recorder:
    """`run` is the handler of a dispatch mode. `inputs` must have memory of their own.

    It keeps no intermediate result alive. Tensors from elsewhere are constants, read anew at each replay.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.is_faithful = True  # until something happens that a program would not repeat
        self.made_bytes = 0
        self._steps: list[Step] = []
        self._values: dict[Hashable, Value] = {}  # by reading and layout
        self._constants: dict[str, Tensor] = {}
        self._bases: dict[Hashable, tuple[Value, int]] = {}  # by reading, with their offsets
        self._memory: dict[int, StorageWeakRef] = {}  # which keeps the keys from being used again
        self._written: set[int] = set()
        self._inputs = list(map(self._add_base, inputs))

    def program(self, outputs: Sequence[Tensor]) -> Program | None:
        values = list(map(self._value, outputs)) if self._accepts(outputs) else []
        made = self._memory.keys() - {value.memory for value in self._inputs}
        if not (self.is_faithful and self._written <= made):
            return None
        changing = self._written | {value.memory for value in values}
        return Program(self._inputs, self._constants, self._steps, values, changing)

    def pin(self, tensor: Tensor) -> None:
        """Python has read these values, so a replay must find the same."""
        with _torch.functions_unwatched(), _torch.Suspension(1):
            if self._accepts([tensor := _torch.raw(tensor)]):
                value = self._value(tensor)
                self._steps.append(Step(Tensor.tolist, (value,), {}, [value], {}, repr(tensor.tolist())))

    def run(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        if operator in _STRIDED_VIEWS:
            return operator(*args, **kwargs)
        tensors = operands(args, kwargs)
        self.is_faithful &= (
            operator.namespace in ("aten", "prim") and operator.overloadpacket not in _MOVE_MEMORY
        )
        if not self._accepts(tensors) or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        written = dispatch.written_by(operator, args, kwargs)
        layouts = list(map(_layout, written))
        self.is_faithful = False  # for good if the operator raises, since the function may catch that
        result = operator(*args, **kwargs)
        self.is_faithful = layouts == list(map(_layout, written))
        self._written.update(map(_torch.storage_key, written))
        if not (self._accepts(results := tensors_in([result])) and (tensors or results)):
            return result
        foreign = {key for key in map(_torch.storage_key, tensors) if key not in self._memory}
        new = {
            place: tensor
            for place, tensor in enumerate(results)
            if (reading := _reading(tensor)) not in self._bases and reading[0] not in foreign
        }
        if results and not written and not new:  # a view
            self.is_faithful = len(tensors) == 1
            return result
        reads, (args, kwargs) = list(map(self._value, tensors)), map_tensors(self._value, (args, kwargs))
        makes = {
            n: self._add_base(tensor) for n, tensor in new.items() if _reading(tensor) not in self._bases
        }
        expected = None if results else repr(result)
        self._steps.append(
            Step(operator, args, kwargs, reads, makes, expected, bool(written), isinstance(result, Tensor))
        )
        return result

    def _accepts(self, tensors: Sequence[Tensor]) -> bool:
        self.is_faithful = self.is_faithful and all(map(dispatch.is_strided, tensors))
        return self.is_faithful

    def _add(self, tensor: Tensor) -> Value:
        reading, layout = _reading(tensor), _layout(tensor)
        value = Value(f"tensor{len(self._values)}", reading[0], tensor.shape, tensor.stride(), tensor.dtype)
        self._values[reading, layout] = value
        return value

    def _add_base(self, tensor: Tensor) -> Value:
        value = self._add(tensor)
        self._bases[_reading(tensor)] = value, int(tensor.storage_offset())
        self._memory[value.memory] = StorageWeakRef(tensor.untyped_storage())
        self.made_bytes += tensor.nbytes
        return value

    def _value(self, tensor: Tensor) -> Value:
        reading, layout = _reading(tensor), _layout(tensor)
        if (value := self._values.get((reading, layout))) is not None:
            return value
        value = self._add(tensor)
        if reading in self._bases:
            base, start = self._bases[reading]
            self._steps.append(Step(view, (base, *layout[:2], layout[2] - start), {}, [base], {0: value}))
        else:
            self.is_faithful &= value.memory not in self._memory
            self._constants[value.name] = tensor.detach()
        return value
