"""Recorded runs against real reruns, beside fit, kronfluence, bergson and BM25; their cost; and kills.

The first run trains each task 31 times, which takes over an hour. The reruns and each method's scores are
cached under out/recording. bergson runs only if it is installed.
"""

import argparse
import logging
import time
import warnings

import torch

from benchmarks.recording import sections
from benchmarks.recording.methods import METHODS, RECORDED
from benchmarks.recording.tasks import TASKS
from benchmarks.timing import machine

SECTIONS = {"quality": sections.quality, "cost": sections.cost, "kills": sections.kills}


def parse() -> tuple[list[str], sections.Choice]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=[name for name in METHODS if name != "unsmoothed"],
        help="the rows of quality; by default all but unsmoothed, which is the recorded run at smoothing=0",
    )
    parser.add_argument("--no-peers", action="store_true", help="keep only the rows of the recorded run")
    parser.add_argument(
        "--recompute",
        nargs="*",
        choices=METHODS,
        default=RECORDED,
        help="the methods whose cached scores are not used; by default those of the recorded run",
    )
    parser.add_argument("--rounds", type=int, default=3, help="how often cost times each kind of training")
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)} (choose from {', '.join(SECTIONS)})")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    methods = [name for name in given.methods if name in RECORDED or not given.no_peers]
    choice = sections.Choice(given.tasks, methods, given.recompute, given.rounds)
    return given.sections or list(SECTIONS), choice


def main() -> None:
    names, choice = parse()
    # The peers' warnings and logs would break up the tables.
    warnings.filterwarnings("ignore", module=r"(torch|kronfluence|bergson|benchmarks\.recording\.peers)\b")
    logging.disable(logging.INFO)
    print(f"{machine()}, {torch.get_num_threads()} threads")
    for name in names:
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        SECTIONS[name](choice)
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
