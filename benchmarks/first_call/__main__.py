"""The first call of `fgrad.jit` against that of `jax.jit`, each in a new process and after the imports."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

from benchmarks.first_call.steps import STEPS
from benchmarks.timing import machine, markdown


def in_new_process(cache: Path, library: str, *names: str) -> dict:
    folders = {"FGRAD_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    command = [sys.executable, "-m", "benchmarks.first_call.measure", library, *names]
    done = subprocess.run(command, env=os.environ | folders, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def one_round(name: str, used: Path) -> dict[str, dict]:
    """`used` is a cache that has compiled one unrelated function."""
    with tempfile.TemporaryDirectory() as scratch:
        empty, first, second = (Path(scratch, part) for part in ("empty", "first", "second"))
        runs = {
            "jax": in_new_process(empty, "jax", name),
            "empty": in_new_process(empty, "fgrad", name),
            "used": in_new_process(shutil.copytree(used, first), "fgrad", name),
            "warm": in_new_process(first, "fgrad", name),
            "jax later": in_new_process(empty, "jax", "another", name),
            "later": in_new_process(shutil.copytree(used, second), "fgrad", "another", name),
        }
    numpy.testing.assert_allclose(runs["used"]["sizes"], runs["jax"]["sizes"], rtol=1e-3)
    assert all(runs[kind]["sizes"] == runs["used"]["sizes"] for kind in ("empty", "warm", "later"))
    return runs


def row(name: str, rounds: list[dict[str, dict]]) -> list[str]:
    def median(kind: str, figure: str = "first") -> float:
        return statistics.median(runs[kind][figure] for runs in rounds)

    def against(kind: str, peer: str) -> str:
        return f"{median(kind):.1f} s, {median(kind) / median(peer):.1f}x"

    return [
        name,
        f"{median('jax'):.2f} s",
        against("empty", "jax"),
        against("used", "jax"),
        against("later", "jax later"),
        f"{median('warm'):.2f} s",
        *(f"{median(kind, 'step') * 1e3:.2f} ms" for kind in ("warm", "jax")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as used:
        in_new_process(Path(used), "fgrad", "unrelated")
        rows = [
            row(name, [one_round(name, Path(used)) for _ in range(options.rounds)]) for name in options.steps
        ]
    header = ["step", "`jax.jit`", "empty cache", "used cache", "later in a process", "warm cache"]
    print(markdown([*header, "one step", "JAX's step"], rows))


if __name__ == "__main__":
    main()
