"""Peak memory, as a multiple of the batch gradient's."""

import torch
from torch import nn

import fgrad
from benchmarks import workloads
from benchmarks.checks import Checks
from benchmarks.contest import REDUCTIONS, Failure, ratio, ready, reductions
from benchmarks.options import Options
from benchmarks.peak import METHOD, peak
from benchmarks.problem import Problem
from benchmarks.report import Cell, at_most, megabytes, table

TARGET = 1.5
CHUNKS = 4
PROJECTED = 1024


def dense_size(problem: Problem) -> int:
    return problem.size * sum(tensor.nbytes for tensor in problem.params.values())


def reduction_cells(problem: Problem, checks: Checks, unit) -> list[Cell]:
    return [at_most(ratio(peak(each), unit), TARGET) for each in reductions(problem, checks).values()]


def model_row(name: str, options: Options) -> list[Cell]:
    problem = Problem(*options.workload(name))
    checks, unit = Checks(problem), peak(ready(problem.batch_gradient))
    dense = peak(ready(lambda: problem.each().dense(), checks.dense))
    beyond_output = dense if isinstance(dense, Failure) else dense - dense_size(problem)

    chunk_size = max(problem.size // CHUNKS, 1)
    chunk = Problem(problem.model, problem.model_loss, [part[:chunk_size] for part in problem.batch])
    chunked = peak(reductions(problem, checks, chunk_size)["norm"])
    return [
        name,
        megabytes(unit),
        *reduction_cells(problem, checks, unit),
        at_most(ratio(beyond_output, unit), TARGET),
        ratio(chunked, unit),
        at_most(ratio(chunked, peak(ready(chunk.batch_gradient))), TARGET),
    ]


def large_table_rows(options: Options):
    torch.manual_seed(0)
    size, rows = options.scaled(1000), 1_000_000
    model = nn.Sequential(nn.Embedding(rows, 4), nn.Flatten(), nn.Linear(16, 10))
    problem = Problem(model, workloads.classify, (torch.randint(rows, (size, 4)), workloads.labels(size)))
    unit = peak(ready(problem.batch_gradient))
    cells = reduction_cells(problem, Checks(problem), unit)
    yield [f"{rows:,} rows, batch {size:,}", megabytes(dense_size(problem)), megabytes(unit), *cells]


def products_row(name: str, options: Options) -> list[Cell]:
    problem = Problem(*options.workload(name))
    checks, unit = Checks(problem), peak(ready(problem.batch_gradient))
    products = peak(ready(lambda: problem.each().dot(problem.each()), checks.gram))
    projected = peak(ready(lambda: problem.each().project(PROJECTED, fgrad.random.key(0)), checks.project))
    matrix = dense_size(problem) // problem.size * PROJECTED
    return [
        name,
        dense_size(problem) / unit,
        at_most(ratio(products, unit), 2 * TARGET),
        matrix / unit,
        ratio(projected, unit),
    ]


def checkpoint_rows(options: Options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}
    for selection, suffix in {"all": "", "the query projections": "q_proj.weight"}.items():
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, **sizes)).train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith(suffix))
        ids, peaks = torch.randint(512, (options.scaled(8), 65)), []
        for _ in range(2):
            problem = Problem(model, workloads.next_token, (ids[:, :-1], ids[:, 1:].contiguous()))
            peaks.append(peak(ready(lambda p=problem: p.each().norm(), Checks(problem).norm)))
            model.activation_checkpointing_enable()
        yield [selection, *map(megabytes, peaks), ratio(peaks[1], peaks[0])]


def main(options: Options) -> None:
    columns = [f"`{reduction}`" for reduction in REDUCTIONS]
    chunked = [f"`norm` in {CHUNKS} chunks", "the same / one chunk's batch gradient"]
    table(
        f"Peak memory as a multiple of the batch gradient's. {METHOD}",
        ["model", "batch gradient", *columns, "`dense()` beyond its output", *chunked],
        (model_row(name, options) for name in options.models),
    )
    table(
        "A large embedding table, in the same unit.",
        ["table", "B gradients would take", "batch gradient", *columns],
        large_table_rows(options),
    )
    table(
        f"`dot` of two `ExampleGrads`, both made in the call, and `project` to {PROJECTED:,} dimensions, in "
        "the same unit. Each stands beside what it must not build.",
        ["model", "B gradients", "`dot`", "a `parameters x dim` matrix", "`project`"],
        (products_row(name, options) for name in options.models),
    )
    table(
        "The peak of `norm` with Hugging Face's activation checkpoints, on a Llama of 12 layers of width "
        "128, with 8 texts of 64 tokens.",
        ["selected parameters", "without", "with checkpoints", "ratio"],
        checkpoint_rows(options),
    )
