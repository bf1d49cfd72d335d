"""A pass of scores over many small batches, which is recorded once and then replayed."""

import torch

import fgrad
from benchmarks.checks import close
from benchmarks.contest import race, ratio, ready
from benchmarks.options import Options
from benchmarks.peers import loop
from benchmarks.problem import Problem
from benchmarks.report import Cell, at_most, milliseconds, table

QUERIES, BATCHES, TARGET = 8, 100, 1.0


def row(name: str, options: Options) -> list[Cell]:
    size = options.batch_size(name)
    model, loss, data = options.workload(name, size * BATCHES)
    whole = Problem(model, loss, data)
    one = Problem(model, loss, data)
    fitted = fgrad.influence.fit(
        whole.loss, whole.params, data, method="dot", batch_size=size, progress=False
    )
    queries = tuple(part[:QUERIES] for part in data)

    def gradients() -> None:
        for batch in zip(*(part.split(size) for part in data), strict=True):
            one.batch = batch
            one.batch_gradient()

    def check(scores: torch.Tensor) -> None:
        sample = list(range(0, whole.size, whole.size // 10 + 1))
        asked, scored = (list(map(whole.example_gradient, rows)) for rows in (range(QUERIES), sample))
        close(
            scores[:, sample], torch.tensor([[loop.tree_dot(q, g) for g in scored] for q in asked]), "a score"
        )

    times = race(
        {"gradients": ready(gradients), "scores": ready(lambda: fitted.scores(queries), check)}, options
    )
    each = [milliseconds(ratio(times[what], BATCHES)) for what in ("gradients", "scores")]
    return [name, *each, at_most(ratio(times["scores"], times["gradients"]), TARGET)]


def main(options: Options) -> None:
    table(
        f'`"dot"` scores of {QUERIES} queries over {BATCHES} batches, with the recording: time a batch.',
        ["model", "batch gradient", "scores", "in batch gradients"],
        (row(name, options) for name in options.among("mlp", "wide_deep")),
    )
