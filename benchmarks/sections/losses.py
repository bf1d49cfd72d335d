"""What influence scores cost under a loss that is no plain mean."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fgrad
from benchmarks.options import Options
from benchmarks.report import Cell, at_most, milliseconds, table
from benchmarks.timing import interleaved

QUERIES = 8
BATCHES = {"mlp": 40, "cnn": 12, "gpt": 8}
WEIGHTED_TARGET, CONTRASTIVE_TARGET = 1.1, 4.0
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def weighted(name: str, options: Options) -> list[Cell]:
    """A fit and one pass of scores, with class weights or a mean over tokens, and with a plain mean."""
    size = options.batch_size(name)
    model, _, (x, y) = options.workload(name, size * BATCHES[name])
    apply, params, frozen = fgrad.nn.make_functional(model)
    class_weights = torch.linspace(0.2, 2, 10)
    lengths = torch.randint(1, y.shape[-1] + 1, (len(y), 1))
    labels = y if y.ndim == 1 else y.masked_fill(torch.arange(y.shape[-1]) >= lengths, -100)

    def loss(is_weighted: bool, params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        output = apply(params | frozen, x)
        if y.ndim == 1:
            return F.cross_entropy(output, y, class_weights if is_weighted else None)
        losses = F.cross_entropy(
            output.logits.flatten(0, 1), y.flatten(), reduction="mean" if is_weighted else "none"
        )
        return losses if is_weighted else losses.mean()

    def scores(is_weighted: bool, method: str) -> Tensor:
        function = functools.partial(loss, is_weighted)
        fitted = fgrad.influence.fit(
            function, params, (x, labels), method=method, batch_size=size, progress=False
        )
        return fitted.scores((x[:QUERIES], labels[:QUERIES]))

    cells: list[Cell] = [name, "class weights" if y.ndim == 1 else "token mean"]
    for method in "dot", "ekfac":
        runs = {str(flag): functools.partial(scores, flag, method) for flag in (False, True)}
        times = interleaved(runs, 0 if options.quick else 10, 1 if options.quick or method == "ekfac" else 3)
        cells += [milliseconds(times["False"]), at_most(times["True"] / times["False"], WEIGHTED_TARGET)]
    return cells


def contrastive(layers: int, options: Options) -> list[Cell]:
    from transformers import AutoModel

    torch.manual_seed(0)
    size, length, batches = options.scaled(64), 32, 4
    model = AutoModel.from_pretrained(ENCODER).eval().requires_grad_(False)
    model.encoder.layer[-layers:].requires_grad_(True)
    apply, params, frozen = fgrad.nn.make_functional(model)

    def texts(count: int) -> dict[str, Tensor]:
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (count, 1))
        return {
            "input_ids": torch.randint(1000, 30000, (count, length)) * mask,
            "attention_mask": mask.long(),
        }

    def embed(forward: Callable, text: dict[str, Tensor]) -> Tensor:
        states = forward(**text).last_hidden_state
        return F.normalize((states * text["attention_mask"][..., None]).sum(1))

    def info_nce(forward: Callable, questions: dict[str, Tensor], answers: dict[str, Tensor]) -> Tensor:
        logits = 20 * embed(forward, questions) @ embed(forward, answers).T
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def similarity(forward: Callable, questions: dict[str, Tensor], answers: dict[str, Tensor]) -> Tensor:
        return (embed(forward, questions) * embed(forward, answers)).sum()

    def pure(function: Callable) -> Callable:
        return lambda params, *batch: function(functools.partial(apply, params | frozen), *batch)

    def plain(function: Callable, data: tuple, rows: slice) -> Tensor:
        value = function(model, *fgrad.tree.map(lambda tensor: tensor[rows], data))
        grads = torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad])
        return torch.cat([g.flatten() for g in grads])

    data, queries = ((texts(count), texts(count)) for count in (size * batches, QUERIES))
    fitted = fgrad.influence.fit(pure(info_nce), params, data, method="dot", batch_size=size, progress=False)
    share = plain(info_nce, data, slice(size)) - plain(info_nce, data, slice(1, size))
    expected = (
        torch.stack([plain(similarity, queries, slice(q, q + 1)) @ share for q in range(QUERIES)]) * size
    )
    found = fitted.scores(queries, pure(similarity))[:, 0]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2 * float(expected.abs().max()))
    runs = {
        "gradient": lambda: plain(info_nce, data, slice(size)),
        "scores": lambda: fitted.scores(queries, pure(similarity)),
    }
    times = interleaved(runs, 0, 1 if options.quick else 3, warm_up=False)
    ratio = times["scores"] / batches / times["gradient"]
    return [str(layers), milliseconds(times["gradient"]), at_most(ratio, CONTRASTIVE_TARGET)]


def main(options: Options) -> None:
    table(
        f"A fit and the scores of {QUERIES} queries, under a plain mean and a weighted one.",
        ["model", "loss", 'plain `"dot"`', "weighted / plain", 'plain `"ekfac"`', "weighted / plain"],
        (weighted(name, options) for name in options.among(*BATCHES)),
    )
    table(
        f'In-batch negatives on all-MiniLM-L6-v2, at batch 64: `"dot"` scores of {QUERIES} queries.',
        ["last layers", "batch gradient", "batch gradients for each batch"],
        (contrastive(layers, options) for layers in (1, 2)),
    )
