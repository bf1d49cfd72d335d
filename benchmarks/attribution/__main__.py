"""fgrad's influence scores against real retraining, and against kronfluence, dattri and Captum.

The first run retrains 100 halves of each task's data, which takes minutes, and caches the result under out/.
"""

import argparse
import time
import warnings

import torch

from benchmarks.attribution import sections
from benchmarks.attribution.language import LanguageTask
from benchmarks.attribution.methods import METHODS
from benchmarks.attribution.tasks import TASKS
from benchmarks.timing import machine

SECTIONS = {"quality": sections.quality, "speed": sections.speed, "mislabels": sections.mislabels}


def parse() -> tuple[list[str], sections.Choice]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attribution", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(SECTIONS)}")
    tasks = [*TASKS, LanguageTask.name]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="fgrad's rows")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers, and so all of speed")
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)} (choose from {', '.join(SECTIONS)})")
    return given.sections or list(SECTIONS), sections.Choice(given.tasks, given.methods, not given.no_peers)


def main() -> None:
    names, choice = parse()
    # The peers' warnings would break up the tables.
    warnings.filterwarnings(
        "ignore", module=r"(torch|kronfluence|dattri|captum|benchmarks\.attribution\.peers)\b"
    )
    print(f"{machine()}, {torch.get_num_threads()} threads")
    for name in names:
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        SECTIONS[name](choice)
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
