"""A process that trains and scores is killed at a random moment, and started again."""

import contextlib
import io
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import fgrad

TEXTS, BATCH_SIZE, EPOCHS, QUERIES, SAVE_STEPS = 96, 4, 2, 2, 10
STEPS = TEXTS // BATCH_SIZE * EPOCHS
TRAINING, BACK, DONE = "training", "the way back", "done"
# Importing these takes longer than a run, so children are forked from a server that has them.
PRELOADED = [
    __name__,
    "fgrad.influence",
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
]


class Kill(NamedTuple):
    phase: str
    steps: int  # that were trained
    seconds: float  # into the phase
    checkpoint: int  # the step of the last complete one, or 0
    is_torn: bool  # a later checkpoint was begun
    has_progress: bool  # a part of the way back was stored


class Trial:
    """One run in a folder of its own, by as many processes as it takes."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def finish(self) -> tuple[Tensor, dict[str, float]]:
        """The scores, and the seconds of each phase."""
        with self._child() as (child, messages):
            starts = {phase: time.perf_counter() for phase, steps in messages if steps is None}
        if child.exitcode:
            raise RuntimeError(f"The process ended with code {child.exitcode}, and printed why")
        seconds = {phase: starts[after] - starts[phase] for phase, after in itertools.pairwise(starts)}
        return fgrad.load(self._folder / "scores.safetensors"), seconds

    def kill(self, phase: str, seconds: float) -> Kill | None:
        """So long after `phase` begins. None if the phase was over by then."""
        with self._child() as (child, messages):
            seen = list(itertools.takewhile(lambda message: message != (phase, None), messages))
            child.join(seconds)
            if child.is_alive():
                child.kill()
            seen += [(phase, None), *messages]
        if child.exitcode not in (0, -signal.SIGKILL):
            raise RuntimeError(f"The process ended with code {child.exitcode}, and printed why")
        if seen[-1][0] != phase:
            return None
        complete = _last_complete(self._folder)
        is_torn = any(_step_of(path) > complete for path in self._folder.glob("checkpoint-*"))
        has_progress = any(self._folder.glob("recording/scores-*"))
        return Kill(phase, max(steps or 0 for _, steps in seen), seconds, complete, is_torn, has_progress)

    @contextlib.contextmanager
    def _child(self) -> Iterator[tuple[multiprocessing.Process, Iterator[tuple[str, int | None]]]]:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_train_and_score, args=(self._folder, writer), daemon=True)
        with writer:
            child.start()

        def messages() -> Iterator[tuple[str, int | None]]:
            with contextlib.suppress(EOFError):
                while True:
                    yield reader.recv()

        with reader:
            yield child, messages()
            child.join()


@contextlib.contextmanager
def trial() -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as folder:
        yield Trial(folder)


def _train_and_score(folder: Path, parent: Connection) -> None:
    """A user's script, which also tells the parent of each phase and step."""
    import transformers

    class Notes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            parent.send((TRAINING, state.global_step))

        def on_save(self, args, state, control, **_):
            # The Trainer writes a checkpoint in place, so a kill can tear it.
            (folder / f"checkpoint-{state.global_step}" / "complete").touch()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (TEXTS + QUERIES, 16))]
    arguments = transformers.TrainingArguments(
        os.fspath(folder),
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=EPOCHS,
        learning_rate=1e-3,
        save_steps=SAVE_STEPS,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows[:TEXTS], callbacks=[Notes()])
    parent.send((TRAINING, None))
    run = fgrad.influence.record_trainer(trainer, folder / "recording", progress=False)
    step = _last_complete(folder)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(resume_from_checkpoint=os.fspath(folder / f"checkpoint-{step}") if step else None)
    parent.send((BACK, None))
    scores = run.scores(rows[TEXTS:])
    parent.send((DONE, None))
    fgrad.save(folder / "scores.safetensors", scores)


def _last_complete(folder: Path) -> int:
    return max((_step_of(path.parent) for path in folder.glob("checkpoint-*/complete")), default=0)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
