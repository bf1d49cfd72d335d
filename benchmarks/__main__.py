"""fgrad against its speed and memory targets, and against its peers."""

import argparse
import importlib
import time
import warnings

import torch

from benchmarks.options import Options
from benchmarks.timing import machine
from benchmarks.workloads import MODELS

SECTIONS = (
    "reductions",
    "jit",
    "dense",
    "variance",
    "subsets",
    "memory",
    "growth",
    "losses",
    "replay",
    "graphs",
    "transforms",
)


def parse() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--quick", action="store_true", help="small batches, one round: only shows it runs")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out compiled torch.func, and jit unless it is named"
    )
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)} (choose from {', '.join(SECTIONS)})")
    default = [name for name in SECTIONS if not (given.no_compile and name == "jit")]
    return given.sections or default, Options(tuple(given.models), given.quick, not given.no_compile)


def main() -> None:
    sections, options = parse()
    # The peers warn on every model, which would break up the tables.
    warnings.filterwarnings("ignore", module=r"(torch|opacus|backpack|peft|benchmarks\.peers)\b")
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    print(f"{machine()}, {torch.get_num_threads()} threads")
    if options.quick:
        print("\nA quick run: the figures say nothing about the targets.")
    for name in sections:
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        if name == "transforms":
            print()
            importlib.import_module("benchmarks.transforms").main()
        else:
            importlib.import_module(f"benchmarks.sections.{name}").main(options)
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
