"""Seeing to it that every answer of a fit belongs to the loss and the data that it was made from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.driver import guarded
from fgrad._core.interceptor import Interceptor
from fgrad._core.results import split_loss
from fgrad._dataset import rounding
from fgrad._objects.checksums import Checksum
from fgrad._objects.parts import reachable_tensors
from fgrad._objects.snapshot import Snapshot
from fgrad._torch.calls import METADATA, Args, Func, Kwargs
from fgrad.errors import ChangedError, relays, tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall


class _Call(threading.local):
    checked: set[Any] | None = None  # in the public call that this thread is in
    at_end: contextlib.ExitStack


_call = _Call()


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Inside, none of the user's code runs between passes, so each thing is checked once."""
    if _call.checked is not None:
        yield
        return
    try:
        with contextlib.ExitStack() as _call.at_end:
            _call.checked = set()
            yield
    finally:
        _call.checked = None


def _is_due(watch: object) -> bool:
    return _call.checked is not None and watch not in _call.checked


def _refuse(change: str) -> NoReturn:
    raise ChangedError(
        f"{change}, so old and new would be mixed. Undo that, or start anew; or change a copy."
    )


class DataWatch:
    """Of the tensors that are read again at each pass. A copy of them could double the memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._checksums = [(tensor, Checksum(tensor)) for tensor in tensors]
        if _call.checked is not None:
            _call.checked.add(self)

    def check(self) -> None:
        if not _is_due(self):
            return
        for number, (tensor, checksum) in enumerate(self._checksums):
            if not checksum.matches(tensor):
                _refuse(f"Tensor {number} of the data has been changed in place since it was given")
        assert _call.checked is not None
        _call.checked.add(self)


class FunctionWatch:
    """Of a function that is called again later, and is no loss. Call `function` in its place."""

    def __init__(self, function: Callable[..., Any], role: str) -> None:
        self._snapshot, self._role = Snapshot(function), role
        self.function = self._snapshot.function
        _call.at_end.callback(self._snapshot.settle)

    def check(self) -> None:
        if name := self._snapshot.change():
            _refuse(f"`{name}`, which {self._role} reads, has changed since it was given")
        _call.at_end.callback(self._snapshot.settle)


class _Operands(Interceptor):
    """Notes the memory and the numbers that a loss gives to torch."""

    def __init__(self) -> None:
        self.memory: set[int] = set()
        self.numbers: set[float] = set()

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for given in () if func in METADATA else (*args, *kwargs.values()):
            for value in given if type(given) in (list, tuple) else [given]:
                if isinstance(value, Tensor):
                    self.memory.add(_torch.storage_key(value))
                elif isinstance(value, float):
                    self.numbers.add(float(value))
        return func(*args, **kwargs)


class LossWatch:
    """`loss` calls `snapshot.function`, and is tried on two examples of `sample`.

    That shows what it really reads and what it writes itself. Its value there stands for whatever cannot be
    compared, such as a file.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        loss: Callable[..., Any],
        params: MarkedCall,
        given: set[int],
        sample: Examples,
        is_low_precision: bool,
    ) -> None:
        """`given` has the memory of the tensors that `params` are copies of."""
        self.snapshot, self._loss, self._params = snapshot, loss, params
        self._is_low_precision, self._tolerance = is_low_precision, 0.0
        self._tolerance = self._rounding()
        reachable = reachable_tensors([snapshot.function])
        # Those that the snapshot does not look into, as in a model that was converted without copying.
        known = {id(value) for _, value, _ in snapshot.values()}
        others = [tensor for tensor in reachable if id(tensor) not in known]
        versions = [0 if tensor.is_inference() else _torch.version(tensor) for tensor in others]
        memory: set[int] = set()
        self.numbers: set[float] = set()
        self._sample, self._value = sample, None
        for size in (1, 2):  # what it logs of a batch differs between them
            with tolerating():  # it may take only one size
                few, operands = sample.part(range(min(size, sample.size))).snapshot(), list[_Operands]()
                self._value, self._sample = self._run(few, operands), few
                memory |= operands[-1].memory
                self.numbers |= operands[-1].numbers
            snapshot.settle()
        entries = tuple(end for name in params.paths() if name for end in (f"[{name!r}]", f".{name}"))

        def is_overridden(name: str, value: Any) -> bool:
            """As in `state | params`, where training goes on to change the state's own."""
            if not isinstance(value, Tensor) or (key := _torch.storage_key(value)) in memory:
                return False
            return key in given or name.endswith(entries)

        snapshot.ignore(is_overridden)
        others = [
            tensor
            for tensor, version in zip(others, versions, strict=True)
            if _torch.storage_key(tensor) in memory
            and (tensor.is_inference() or _torch.version(tensor) == version)
        ]
        self._others = [(tensor, Checksum(tensor)) for tensor in others]
        self.tensors = [(_unnamed(tensor), tensor) for tensor in others]  # that it has read
        self.tensors += [
            (f"`{name}`", value)
            for name, value, counts in snapshot.values()
            if counts and isinstance(value, Tensor) and _torch.storage_key(value) in memory
        ]
        self._passed()

    def check(self) -> None:
        if not _is_due(self):
            return
        name = self.snapshot.change()
        value = None
        if name is None or self._value is not None:
            with tolerating():
                value = self._run(self._sample, [])
        # It may have set that itself by now, as with `model.eval()`.
        if name is not None and (name := self.snapshot.change()):
            _refuse(f"`{name}`, which the loss reads, has changed since it was given")
        for tensor, checksum in self._others:
            if not checksum.matches(tensor):
                _refuse(
                    f"The values of {_unnamed(tensor)}, which the loss reads, have changed since it was given"
                )
        if self._value is not None and not self._is_as_before(self._value, value):
            _refuse("On the same examples, the loss gives another value than when it was given")
        self._passed()

    def as_measure(self, measure: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """None if it is the loss."""
        if measure is None or measure is self.snapshot.original:
            return None
        if name := self.snapshot.rebound_in(measure):
            raise ChangedError(
                f"The measure shares `{name}` with the loss, and it has been rebound since the loss was "
                "given, which keeps the old value. Start anew, or give the measure a variable of its own."
            )
        return measure

    def _passed(self) -> None:
        if _call.checked is not None:
            _call.checked.add(self)
            _call.at_end.callback(self.snapshot.settle)

    def _is_as_before(self, before: Tensor, now: Tensor | None) -> bool:
        if now is None or torch.equal(now, before):
            return now is not None
        tolerance = self._rounding()  # its floor is for a loss that is all rounding
        return torch.allclose(now, before, tolerance, tolerance * 1e-2, equal_nan=True)

    def _rounding(self) -> float:
        return max(self._tolerance, rounding.tolerance(self._params.marked, self._is_low_precision))

    def _run(self, examples: Examples, operands: list[_Operands]) -> Tensor:
        count, rows = len(self._params.marked), range(examples.size)

        def run(tensors: list[Tensor]) -> Tensor:
            args = self._params.like_marked(tensors[:count]), *examples.batch(tensors[count:], rows)
            operands.append(_Operands())
            return split_loss(operands[-1].around(lambda: self._loss(*args)), False)[0]

        with torch.enable_grad():  # the loss may differentiate by itself
            value = guarded(run, [*self._params.marked, *examples.subset(rows)], refuse_draws=True)
        return value.detach().cpu().double()


def _unnamed(tensor: Tensor) -> str:
    return f"a tensor of shape {tuple(tensor.shape)}"
