"""A graph of any depth is freed without overflowing the stack."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, threading, torch, fgrad

steps = int(sys.argv[1])
xs, start = torch.full((steps, 1, 1), 1 / steps, dtype=torch.float64), torch.ones(1, 1, dtype=torch.float64)

def loss(w, h):
    return fgrad.scan(lambda h, x: (h @ w + x, None), h, xs)[0].sum()

def run():
    w, slope = start.clone(), torch.tensor(steps + (steps - 1) / 2).double()
    found = [fgrad.grad(loss)(w, start), fgrad.vjp(lambda w: loss(w, start), w)[1](1.0)[0]]
    found.append(fgrad.per_example_grad(loss)(w, start).sum())
    found.append(fgrad.grad(loss)(w.clone().requires_grad_(), start).detach())
    print(all(torch.allclose(g, slope) for g in found))

threading.stack_size(int(sys.argv[2]))
threading.Thread(target=run).start()
"""


@pytest.mark.parametrize(
    ("steps", "stack"), [(3000, 2**18), pytest.param(50_000, 2**23, marks=pytest.mark.slow)]
)
def test_the_gradient_of_a_long_scan(steps, stack):
    command = [sys.executable, "-c", PROGRAM, str(steps), str(stack)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
