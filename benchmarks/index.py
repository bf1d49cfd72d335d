"""What an index finds, what it costs, and how it scales: `python -m benchmarks.index [section ...]`.

Each size of the MLP's data runs in a fresh process. All use one thread. The files are deleted.
"""

import argparse
import copy
import ctypes
import functools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F

import fgrad
from benchmarks.recording.tasks import TASKS, help_text
from benchmarks.report import megabytes, table
from benchmarks.timing import machine
from fgrad.influence import fit, index

INPUTS, HIDDEN, CLASSES = 16, 32, 4
FITTED, QUERIES, K, BATCH = 10_000, 16, 10, 1024
SCALING_DIM, OVERLAP_DIMS = 128, (128, 256, 512)
LORA_TEXTS = 512


def loss(params, x, y):
    hidden = F.linear(x, params["w1"], params["b1"]).relu()
    return F.cross_entropy(F.linear(hidden, params["w2"], params["b2"]), y)


def examples(size, seed):
    """Labelled by a fixed linear map, with noise."""
    teacher = torch.randn(INPUTS, CLASSES, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, INPUTS, generator=generator)
    return x, (x @ teacher + torch.randn(size, CLASSES, generator=generator)).argmax(1)


def trained_fit():
    torch.manual_seed(0)
    data = examples(FITTED, 1)
    shapes = {"w1": (HIDDEN, INPUTS), "b1": (HIDDEN,), "w2": (CLASSES, HIDDEN), "b2": (CLASSES,)}
    params = {name: (0.2 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    for _ in range(100):
        for tensor, gradient in zip(
            params.values(), torch.autograd.grad(loss(params, *data), list(params.values())), strict=True
        ):
            tensor.data -= 0.5 * gradient
    return fit(loss, params, data, method="ekfac", batch_size=BATCH, progress=False)


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measured(work):
    """The result, the seconds, and the highest resident memory, mapped files included. Needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, resident("VmHWM")


def scaling(size):
    torch.set_num_threads(1)
    fitted, queries = trained_fit(), examples(QUERIES, 2)
    with tempfile.TemporaryDirectory() as folder:
        index(fitted, f"{folder}/warm-up", dim=SCALING_DIM).top_k(queries, K)
        fitted, path = fitted.on(examples(size, 3)), Path(folder, "index")
        ctypes.CDLL(None).malloc_trim(0)  # else what making the data left free would hide the rise
        before = resident("VmRSS")
        built, building, building_peak = measured(lambda: index(fitted, path, dim=SCALING_DIM))
        top, querying, querying_peak = measured(lambda: built.top_k(queries, K))
        if not torch.allclose(top.values, fitted.scores(queries).gather(1, top.indices), 1e-3):
            raise AssertionError("top_k differs from the fit's scores")
        disk = sum(file.stat().st_size for file in path.iterdir())
    return building, querying, max(building_peak, querying_peak) - before, building_peak, disk


def scaling_rows(sizes):
    results = []
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(scaling, size).result())
        building, querying, *memory = results[-1]
        yield [f"{size:,}", f"{building:.2f} s", f"{querying:.2f} s", *map(megabytes, memory)]
    ratios = [f"{last / first:.2f}" if first > 0 else "" for first, last in zip(*results, strict=True)]
    yield ["ratio", *ratios]


def recalls(built, queries, exact):
    """The shares of the fit's top that the rows alone find, and that `top_k` finds with its defaults."""
    tops = built.top_k(queries, K, rescore=False), built.top_k(queries, K)
    return [f"{(exact[:, :, None] == top.indices[:, None]).any(2).float().mean():.1%}" for top in tops]


def overlap_rows(size):
    fitted, queries = trained_fit().on(examples(size, 3)), examples(4 * QUERIES, 2)
    exact = fitted.top_k(queries, K).indices
    for dim in (*OVERLAP_DIMS, 4096):
        with tempfile.TemporaryDirectory() as folder:
            shares = recalls(index(fitted, folder, dim=dim), queries, exact)
        yield [str(dim) if dim in OVERLAP_DIMS else "not projected", *shares]


def small_gpt():
    """The task, and texts that it was not trained on."""
    task = TASKS["warm_64_8e-04"]()
    texts, seen = (
        torch.tensor(list(help_text().encode())).unfold(0, 64, 64),
        set(map(tuple, task.ids.tolist())),
    )
    return task, shuffled(texts[[tuple(text) not in seen for text in texts.tolist()]])


def lora():
    from transformers import AutoTokenizer

    task, tokenizer = TASKS["lora"](), AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = shuffled(torch.tensor(tokenizer(help_text(), verbose=False)["input_ids"]).unfold(0, 16, 16))
    task.ids = texts[:LORA_TEXTS]
    return task, texts[LORA_TEXTS:]


def shuffled(texts):
    return texts[torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def epoch(model, texts):
    optimizer = torch.optim.AdamW([tensor for tensor in model.parameters() if tensor.requires_grad])
    for ids in texts.split(64):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()


def language_rows(task, unseen, methods, rounds):
    model, texts, queries = task.train().cpu().eval(), task.ids, unseen[: 4 * QUERIES]
    apply, params, frozen = fgrad.nn.make_functional(model)

    def loss(params, ids):
        return apply(fgrad.merge(params, frozen), input_ids=ids, labels=ids).loss

    for method in methods:
        fitted, ratios = fit(loss, params, texts, method=method, progress=False), []
        with tempfile.TemporaryDirectory() as folder:
            for number in range(rounds):
                _, plain = timed(functools.partial(epoch, copy.deepcopy(model), texts))
                built, building = timed(functools.partial(index, fitted, Path(folder, str(number))))
                ratios.append(building / plain)
            shares = recalls(built, queries, fitted.top_k(queries, K).indices)
            _, asking = timed(functools.partial(built.top_k, queries[:1], K))
        name = fitted.method + " (default)" * (method == "auto")
        yield [name, f"{statistics.median(ratios):.2f}", *shares, f"{asking / plain:.2f}"]


def language(title, task, unseen, methods, rounds):
    table(
        f"{title}: the share of the fit's top {K} of {len(task.ids):,} texts, over {4 * QUERIES} queries. "
        "Times are in epochs of plain training, at 64 texts a step.",
        ["method", "build", "found by the rows alone", "found by top_k", "top_k of one query"],
        language_rows(task, unseen, methods, rounds),
    )


def mlp(size):
    count = (INPUTS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES
    print(f"An MLP of {count} parameters, with EK-FAC fitted on {FITTED:,} examples.")
    table(
        f"Rows of {SCALING_DIM} numbers, and the top {K} for {QUERIES} queries. Working memory is the rise "
        "of the resident peak once the data is loaded; the whole process includes the data.",
        ["examples", "build", "top_k", "working memory", "whole process", "disk"],
        scaling_rows([size, 10 * size]),
    )
    table(
        f"The share of the fit's top {K} of {size:,} examples, over {4 * QUERIES} queries.",
        ["dim", "found by the rows alone", "found by top_k"],
        overlap_rows(size),
    )


def main():
    sections = {
        "gpt2": lambda: language("A small GPT-2", *small_gpt(), arguments.methods, arguments.rounds),
        "mlp": lambda: mlp(arguments.size),
        "lora": lambda: language("distilgpt2 with LoRA", *lora(), arguments.methods, arguments.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default the first two")
    parser.add_argument("--size", type=int, default=100_000, help="the MLP's smaller number of examples")
    parser.add_argument("--methods", nargs="+", default=["auto"], help="for the language models")
    parser.add_argument("--rounds", type=int, default=3, help="of an epoch and a build; the median counts")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    print(f"{machine()}, one thread.")
    for name in arguments.sections or ["gpt2", "mlp"]:
        sections[name]()


if __name__ == "__main__":
    main()
