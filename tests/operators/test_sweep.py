"""torch's own table of operators, through the transforms, against plain autograd."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checks", "samples"), [("vmap per_example_grad hessian ggn", 2), ("perfect_fit jacrev linearize jvp", 1)]
)
def test_no_operator_is_wrong(checks, samples):
    # In a process of its own, since importing the table changes global settings of torch.
    command = [
        sys.executable,
        "-m",
        "benchmarks.operator_sweep",
        f"--samples={samples}",
        "--checks",
        *checks.split(),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    found = json.loads(done.stdout)
    assert found["wrong"] == 0
    assert found["operators"] > 400
    for check in checks.split():
        counts = found["counts"][check]
        assert counts["right"] > 380 * samples, f"Few cases of {check} are right without the loop: {counts}"
