"""One first call in this process. Prints its figures as JSON."""

import json
import os
import statistics
import sys
import time

import numpy

from benchmarks.first_call import steps


def main(library: str, *names: str) -> None:
    """Of the last step that is named. The others are compiled before it."""
    lib = getattr(steps, f"with_{library}")()
    for name in names:
        figures = measured(lib, name)
    print(json.dumps(figures))


def measured(lib: steps.Library, name: str) -> dict:
    step, args = getattr(steps, name)(lib)
    lib.wait(args)
    start, used = time.perf_counter(), sum(os.times()[:4])
    step = lib.transforms.jit(step)
    result = lib.wait(step(*args))
    first, cpu = time.perf_counter() - start, sum(os.times()[:4]) - used
    later = []
    for _ in range(200):
        start = time.perf_counter()
        lib.wait(step(*args))
        later.append(time.perf_counter() - start)
    # One step of Adam moves each parameter by the rate, so its moments say more about the gradient.
    sizes = [float(numpy.abs(numpy.asarray(leaf)).sum()) for leaf in lib.transforms.tree.leaves(result)]
    return {"first": first, "cpu": cpu, "step": statistics.median(later), "sizes": sorted(sizes)}


if __name__ == "__main__":
    main(*sys.argv[1:])
