"""Two and three gloo ranks on loopback give what one process gives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fgrad.influence import fit
from tests.influence import ranks

ROOT = Path(__file__).parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return ranks.results(None, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_rank_gets_the_single_process_result_or_the_error(size, alone, tmp_path):
    ranks.interrupted(tmp_path / "index")  # the ranks resume it
    command = [sys.executable, "-m", "tests.influence.ranks"]
    processes = [
        subprocess.Popen([*command, str(rank), str(size), tmp_path], cwd=ROOT, env=LOOPBACK)
        for rank in range(size)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    for rank in range(size):
        errors, found = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        torch.testing.assert_close(found, alone, rtol=1e-6, atol=1e-8)
        expected = [
            "training example 40 ",
            "nothing to map over",
            'differ in "',
            "first batch",
            "other gradients",
            "other values in `table`",
            "damping",
            "first batch",
            *["later examples"] * 3,
            "different queries",
        ]
        assert [text for text, error in zip(expected, errors, strict=True) if text not in error] == []
        assert errors[0].startswith("Rank 1 failed") == (rank != 1)
    torch.testing.assert_close(ranks.indexed(None, tmp_path / "index"), alone["index"])


# The thread stands for one of gloo's. Exit handlers run last to first, and only a pause hands the GIL over.
WAITING_THREAD = """
import atexit, os, sys, threading
import torch.distributed as dist
from fgrad._dataset.group import Group

exiting, freed = threading.Event(), threading.Event()
threading.Thread(target=lambda: (exiting.wait(), freed.set()), daemon=True).start()
atexit.register(lambda: os._exit(0 if freed.is_set() else 1))
Group(dist.ProcessGroup(0, 2))
atexit.register(exiting.set)
sys.setswitchinterval(100)
"""


@pytest.mark.slow
def test_a_thread_that_waits_for_the_gil_gets_it_before_python_shuts_down():
    assert subprocess.run([sys.executable, "-c", WAITING_THREAD], cwd=ROOT, timeout=300).returncode == 0


def test_a_group_must_be_a_process_group():
    with pytest.raises(TypeError, match=r"group\.WORLD"):
        fit(lambda w, x: (w * x).sum(), torch.ones(1), torch.ones(2), method="dot", group="world")


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launch, "examples/ranks.py"]
    done = subprocess.run(command, cwd=ROOT, env=LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("helped the first three most: [[0, ") == 1
