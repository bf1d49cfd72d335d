"""The steps and checkpoints of a run: for this process alone, or in a folder that outlasts it."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fgrad._core.trees import tensor_leaves
from fgrad.errors import warn
from fgrad.influence.recording.shelf import Shelf
from fgrad.influence.recording.steps import State, Step
from fgrad.io import trees
from fgrad.io.atomic import sync_folder
from fgrad.io.errors import PathLike, StorageError, naming

VERSION = 1
_RECORD = struct.Struct("<QI")  # before each step in a log: its bytes, and its digest


class Journal:
    """A *segment* is the steps from one checkpoint to the next."""

    def __init__(self) -> None:
        self.header: dict[str, Any] = {}  # what the run starts from. Empty until then
        self.starts: list[int] = []  # the steps before which there is a checkpoint
        self.digests: list[int] = []  # of the parameters after each step
        self.trained: list[int] = []  # the parameters in the last checkpoint
        self.is_broken = False  # whether training went on beyond the last step
        self.is_writer = True  # of ranks that train together, all have every step and one writes
        self._shelf = Shelf()

    def __len__(self) -> int:
        return len(self.digests)

    def segments(self, end: int) -> list[range]:
        starts = self.starts[: bisect.bisect_left(self.starts, end)]
        return list(itertools.starmap(range, itertools.pairwise([*starts, end])))

    def start(self, header: dict[str, Any]) -> None:
        self.header = header

    def step(self, number: int) -> Step:
        step: Step = self._shelf["step", number]
        return step

    def state(self, start: int) -> State:
        state: State = self._shelf["state", start]
        return state

    def append(self, step: Step) -> None:
        tensors = [tensor for micro in step.micro_batches for tensor in micro.batch.tensors()]
        self._shelf.put(("step", len(self)), step, tensors)
        self.digests.append(step.digest)

    def checkpoint(self, state: State) -> None:
        self._shelf.put(("state", len(self)), state, tensor_leaves(state))
        self._note(state)

    def _note(self, state: State) -> None:
        self.starts, self.trained = sorted({*self.starts, len(self)}), sorted(state.parameters)

    def rewind(self, length: int) -> None:
        """Training goes on from an earlier step."""
        for number in range(length, len(self)):
            self._shelf.drop(("step", number))
            self._shelf.drop(("state", number + 1))
        self.starts = [start for start in self.starts if start <= length]
        del self.digests[length:]
        self.trained = sorted(self.state(self.starts[-1]).parameters) if length else []
        self.is_broken = False

    def break_off(self) -> None:
        self.is_broken = True

    def recall(self, key: str) -> Any:
        """How far an earlier way back got, or None."""

    def remember(self, key: str, progress: Any) -> None:
        """It matters only if the journal outlasts the process."""


class Folder(Journal):
    """Each segment has a checkpoint and a log of steps, which only grows. A kill can only tear a log's end.

    Once a write has failed, the rest is kept for this process alone.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path, self._can_remember, self._has_appended = Path(path).absolute(), True, False
        self._places: list[tuple[int, int, int]] = []  # of each step: its segment, offset and size
        with naming(path, "open"):
            self.path.mkdir(parents=True, exist_ok=True)
            if self._file("run").exists():
                self._open()
            elif any(not entry.name.startswith((".", "scores-")) for entry in self.path.iterdir()):
                raise StorageError(
                    f"{self.path} holds other files than a recording. Give a folder of its own."
                )

    def _file(self, kind: str, start: int | None = None) -> Path:
        ending = {"steps": ".log", "intact": ""}.get(kind, ".safetensors")
        return self.path / f"{kind}{'' if start is None else f'-{start:08}'}{ending}"

    def _open(self) -> None:
        header = trees.load(self._file("run"))
        if (version := header.get("version") if isinstance(header, dict) else None) != VERSION:
            raise StorageError(
                f"{self.path} has format version {version}, and this fgrad reads version {VERSION}. "
                "Upgrade fgrad."
            )
        starts = sorted(int(file.stem[-8:]) for file in self.path.glob(f"state-{'[0-9]' * 8}.safetensors"))
        logs = {int(file.stem[-8:]) for file in self.path.glob(f"steps-{'[0-9]' * 8}.log")}
        if missing := logs - set(starts):
            raise StorageError(
                f"{self._file('state', min(missing))} is missing. Restore it, or record again."
            )
        if not starts:  # killed before its first step
            return
        for start, end in itertools.zip_longest(starts, starts[1:]):
            if len(self) != start:
                raise StorageError(
                    f"{self.path} is damaged: it lacks steps {len(self)} to {start - 1}. Restore its files, "
                    "or record again."
                )
            self._scan(start, end)
        self.trained = sorted(self.state(starts[-1]).parameters)
        self.header, self.starts, self.is_broken = header, starts, not self._file("intact").exists()

    def _scan(self, start: int, end: int | None) -> None:
        """A log may hold steps beyond its segment, if training went back."""
        with contextlib.suppress(FileNotFoundError), open(self._file("steps", start), "rb") as file:
            total = os.fstat(file.fileno()).st_size
            while len(self) != end and len(head := file.read(_RECORD.size)) == _RECORD.size:
                size, mark = _RECORD.unpack(head)
                if not 0 < size <= total - file.tell():
                    break
                self._places.append((start, file.tell(), size))
                self.digests.append(mark)
                file.seek(size, os.SEEK_CUR)

    def start(self, header: dict[str, Any]) -> None:
        super().start(header)
        with self._writing():
            if self.is_writer:
                trees.save(self._file("run"), header | {"version": VERSION})
                self._file("intact").touch()

    def step(self, number: int) -> Step:
        if number >= len(self._places):
            return super().step(number)
        start, offset, size = self._places[number]
        with naming(path := self._file("steps", start), "read"), open(path, "rb") as file:
            file.seek(offset)
            step = Step.restored(trees.from_bytes(file.read(size), f"Step {number} in {path}"))
        if step.digest != self.digests[number]:
            raise StorageError(f"Another run has been recorded to {self.path} since. Open it again.")
        return step

    def state(self, start: int) -> State:
        if ("state", start) in self._shelf:
            return super().state(start)
        return State(**trees.load(self._file("state", start)))

    def append(self, step: Step) -> None:
        with self._writing():
            if self.is_writer:
                start, mark = self.starts[-1], step.digest
                data = trees.to_bytes(step.stored(), f"step {len(self)}")
                last, offset, size = self._places[-1] if self._places else (-1, 0, 0)
                with open(self._file("steps", start), "ab") as file:
                    end = offset + size if last == start else 0
                    if self._has_appended and file.tell() != end:
                        raise OSError("another process records to it too.")
                    file.truncate(end)  # a kill may have torn it
                    file.write(_RECORD.pack(len(data), mark) + data)
                self._places.append((start, end + _RECORD.size, len(data)))
                self.digests.append(mark)
                self._has_appended = True
                return
        super().append(step)

    def checkpoint(self, state: State) -> None:
        with self._writing():
            if self.is_writer:
                if self._places:  # so that a power cut leaves no gap before the checkpoint
                    with open(self._file("steps", self._places[-1][0]), "ab") as file:
                        os.fsync(file.fileno())
                trees.save(self._file("state", len(self)), state._asdict())
                return self._note(state)
        super().checkpoint(state)

    def rewind(self, length: int) -> None:
        """What follows is moved aside, from its end, so that the rest is whole at every moment."""
        with self._writing():
            if self.is_writer:
                later = [start for start in reversed(self.starts) if start >= length]
                files = [self._file(kind, start) for start in later for kind in ("steps", "state")]
                files = [file for file in files if file.exists() and file != self._file("state", length)]
                aside = next(p for n in itertools.count(1) if not (p := self.path / f"replaced-{n}").exists())
                for file in files:
                    aside.mkdir(exist_ok=True)
                    file.rename(aside / file.name)
                self._file("intact").touch()
                sync_folder(self.path)
        del self._places[length:]
        super().rewind(length)

    def break_off(self) -> None:
        super().break_off()
        self._mark_broken()

    def _mark_broken(self) -> None:
        """By removing a file, which a full disk allows."""
        if self.is_writer:
            with contextlib.suppress(OSError):
                self._file("intact").unlink()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._mark_broken()
            self.is_writer = False
            warn(
                f"Cannot write to {self.path}, so the recording there ends after {len(self)} steps: {error} "
                "Training goes on, and the rest is kept for this process alone."
            )

    def recall(self, key: str) -> Any:
        with contextlib.suppress(StorageError):  # then the work is done again
            return trees.load(self._file(f"scores-{key}"))

    def remember(self, key: str, progress: Any) -> None:
        try:
            if self._can_remember:
                trees.save(self._file(f"scores-{key}"), progress)
        except StorageError as error:
            self._can_remember = False
            warn(f"{error} Scoring goes on, but would start again after a kill.")
