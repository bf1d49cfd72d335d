"""The gradient of a recurrent network through `scan`: compiling it, running it, and its memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import torch

import fgrad
from benchmarks.contest import ready
from benchmarks.peak import peak
from benchmarks.timing import interleaved, machine, markdown

INPUTS = 8
SIZES = [(1, 32), (4, 32), (16, 32), (32, 64), (64, 128)]  # batch, width


def problem(steps: int, batch: int, width: int) -> tuple:
    torch.manual_seed(0)
    params = {
        "w": torch.randn(width, width) / width**0.5,
        "u": torch.randn(INPUTS, width),
        "b": torch.zeros(width),
    }
    return params, torch.randn(steps, batch, INPUTS)


def loss(np, scan, **options):
    def of(params, xs):
        def step(h, x):
            h = np.tanh(h @ params["w"] + x @ params["u"] + params["b"])
            return h, (h**2).mean()

        return scan(step, np.zeros((xs.shape[1], len(params["b"]))), xs, **options)[1].mean()

    return of


def ours(**options):
    return fgrad.grad(loss(torch, fgrad.scan, **options))


def theirs():
    return jax.jit(jax.grad(loss(jnp, jax.lax.scan)))


def in_jax(value):
    return jax.tree.map(lambda tensor: jnp.asarray(tensor.numpy()), value)


def first_call(library: str, steps: int) -> float:
    """After an unrelated function, so that loading the compiler does not hide a difference."""
    args = problem(steps, 32, 64)
    jit, step, args = (
        (jax.jit, theirs(), in_jax(args)) if library == "jax" else (fgrad.jit, fgrad.jit(ours()), args)
    )
    jit(lambda x: x * x + 1)(args[0]["b"])
    start = time.perf_counter()
    jax.block_until_ready(step(*args))
    return time.perf_counter() - start


def in_new_process(library: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.loops", library, str(steps)]
        return float(subprocess.check_output(command, env=os.environ | {"FGRAD_CACHE_DIR": cache}))


def compiling(library: str) -> list[str]:
    rounds = [[in_new_process(library, steps) for steps in (20, 3000)] for _ in range(3)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    return [library, f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.2f}"]


def running(batch: int, width: int) -> list[str]:
    args, eager, compiled, peer = problem(1000, batch, width), ours(), fgrad.jit(ours()), theirs()
    their_args = in_jax(args)
    expected = jax.tree.map(lambda array: torch.tensor(array.tolist()), peer(*their_args))
    torch.testing.assert_close(compiled(*args), expected, rtol=1e-3, atol=1e-6)
    times = interleaved(
        {"jax": lambda: jax.block_until_ready(peer(*their_args)), "jit": lambda: compiled(*args)}
    )
    times |= interleaved({"eager": lambda: eager(*args)}, 1.0, 2)
    return [
        f"{batch}, {width}",
        f"{times['jax'] * 1e3:.1f} ms",
        *(f"{times[k] / times['jax']:.2f}" for k in ("jit", "eager")),
    ]


def memory(steps: int) -> list[str]:
    args, row = problem(steps, 64, 128), [str(steps)]
    for f in ours(), ours(checkpoint=True), fgrad.jit(ours()), fgrad.jit(ours(checkpoint=True)):
        f(*args)
        row.append(f"{peak(ready(lambda f=f: f(*args))) / 1e6:.1f} MB")
    return row


def main() -> None:
    torch.set_num_threads(1)
    if sys.argv[1:]:
        print(first_call(sys.argv[1], int(sys.argv[2])))
        return
    tables = [
        markdown(["first call", "20 steps", "3,000 steps", "ratio"], list(map(compiling, ["fgrad", "jax"]))),
        markdown(
            ["batch, width", "`jax.jit`", "`fgrad.jit`", "without `jit`"], [running(*size) for size in SIZES]
        ),
        markdown(["steps", "plain", "checkpointed", "`jit`", "both"], list(map(memory, [100, 400, 1600]))),
    ]
    print(machine(), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
