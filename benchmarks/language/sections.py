"""The tables."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import fgrad
from benchmarks.contest import Failure
from benchmarks.language import limited
from benchmarks.language.facts import BATCH_SIZE, Facts, epoch, functional
from benchmarks.report import Cell, Missed, at_least, at_most, megabytes, table

LIMIT = 6 * 10**9
TEXTS = 2048
EPOCHS_TARGET, STORED_TARGET, PRECISION_TARGET = 2, 20, 0.95


def memory() -> None:
    def row(name: str, size: int) -> list[Cell]:
        command = ["prlimit", f"--data={LIMIT}", sys.executable, "-m", limited.__name__, name, str(size)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return [name, str(size), Missed(Failure("failed", done.stderr.strip()[-300:])), "", "", ""]
        method, peak, *times = json.loads(done.stdout.splitlines()[-1])
        return [name, str(size), method, megabytes(peak), *(f"{seconds:.0f} s" for seconds in times)]

    rows = (row(name, size * n) for name, (_, _, size) in limited.MODELS.items() for n in (1, 10))
    caption = f"With {LIMIT / 1e9:g} GB for the process, and {limited.QUERIES} queries. Times are of the CPU."
    table(caption, ["", "texts", "method", "peak resident memory", "fit", "top_k"], rows)


def cost() -> None:
    task = Facts(False, others=TEXTS - 108)
    model = task.start
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    start = time.process_time()
    epoch(model, optimizer, task.data)
    middle = time.process_time()
    loss, params = functional(model)
    fitted = fgrad.influence.fit(loss, params, task.data, progress=False)
    epochs = (time.process_time() - middle) / (middle - start)
    with tempfile.TemporaryDirectory() as folder:
        fitted.save(path := Path(folder, "fit.safetensors"))
        stored = path.stat().st_size
    adapter = sum(weight.nbytes for weight in params.values())
    row = [f"{middle - start:.0f} s", at_most(epochs, EPOCHS_TARGET), megabytes(adapter)]
    table(
        f"LoRA on distilgpt2, with {len(task.texts):,} texts. An epoch has batches of {BATCH_SIZE}.",
        ["an epoch", "fit, in epochs", "the adapter", "the stored fit, in adapters"],
        [[*row, at_most(stored / adapter, STORED_TARGET)]],
    )


def facts() -> None:
    def rows() -> Iterator[list[Cell]]:
        for task in map(Facts, (True, False)):
            problem = *functional(task.model), task.data
            fitted, cosine = (
                fgrad.influence.fit(*problem, method=m, progress=False) for m in ("auto", "cos")
            )
            labels = task.data["labels"]
            is_answer = torch.isin(labels, task.queries["labels"])
            narrowed = fitted.on(task.data | {"labels": labels.where(is_answer, -100)})
            ways = narrowed.most_like, fitted.most_like, fitted.top_k, cosine.top_k
            tops = [ask(task.queries, 3).indices for ask in ways]
            like, *others = map(task.precision, [*tops, _bm25(task).topk(3).indices])
            yield [task.name, task.accuracy(), at_least(like, PRECISION_TARGET), *others]

    header = [
        "trained on",
        "right answers",
        "most_like, on the answers' tokens",
        "most_like",
        "top_k",
        '"cos"',
        "BM25",
    ]
    table("The share of sources among the first 3 texts for a question.", header, rows())


def _bm25(task: Facts) -> Tensor:
    import bm25s

    index = bm25s.BM25()
    index.index([text.lower().split() for text in task.texts], show_progress=False)
    return torch.stack([torch.from_numpy(index.get_scores(text.lower().split())) for text in task.questions])
