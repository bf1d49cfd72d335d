"""The defaults of `fit` on pretrained language models: memory, cost, and tracing facts.

It downloads distilgpt2 and SmolLM2-135M, and caches two fine-tunes under out/. `memory` needs prlimit.
"""

import argparse
import time

import torch
import transformers

from benchmarks.language import sections
from benchmarks.timing import machine

SECTIONS = {"memory": sections.memory, "cost": sections.cost, "facts": sections.facts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(SECTIONS)}")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)} (choose from {', '.join(SECTIONS)})")
    transformers.logging.disable_progress_bar()
    print(f"{machine()}, {torch.get_num_threads()} threads")
    for name in names:
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        SECTIONS[name]()
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
