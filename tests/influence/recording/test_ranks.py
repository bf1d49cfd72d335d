"""Runs under DistributedDataParallel, on two gloo ranks on loopback."""

import subprocess
import sys

import pytest

from tests.influence.test_ranks import LOOPBACK, ROOT


@pytest.mark.slow
@pytest.mark.parametrize("job", ["own_loop", "under_trainer"])
def test_two_ranks_are_recorded_and_share_the_queries(job, tmp_path):
    command = [sys.executable, "-m", "tests.influence.recording.ranks", job]
    processes = [
        subprocess.Popen([*command, str(rank), tmp_path], cwd=ROOT, env=LOOPBACK) for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
