"""torch's own table of operators, through the transforms, against plain autograd."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_operator_is_wrong():
    # In a process of its own, since importing the table changes global settings of torch.
    command = [sys.executable, "-m", "benchmarks.operator_sweep", "--samples", "2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    found = json.loads(done.stdout)
    assert found["wrong"] == 0
    assert found["operators"] > 550
    assert {"vmap", "per_example_grad", "hessian", "ggn"} <= found["counts"].keys()
    for check, counts in found["counts"].items():
        assert counts["right"] > 750, f"{check} has few cases that are right without the loop: {counts}"
