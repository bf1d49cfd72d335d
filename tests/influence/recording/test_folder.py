"""Recordings in folders: opened again, resumed, damaged, and on a disk that fills up."""

import copy
import errno
import itertools
import shutil
from pathlib import Path

import pytest
import torch

import fgrad
from fgrad.influence.recording import journal, unrolling
from tests.influence.recording.loops import Job, assert_same_model, classes, entropy, mlp
from tests.influence.recording.test_loops import plain_step

FIXTURE = Path(__file__).parents[2] / "fixtures" / "run1"


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def job_of(**options):
    defaults = {"make_model": lambda: mlp(torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.1)), "epochs": 9}
    return Job(make_optimizer=adam, **defaults | options)


def opened(job, path):
    model, optimizer, loader = job.parts()
    return fgrad.influence.record(model, optimizer, loader, job.loss, path)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    job, path = job_of(), tmp_path_factory.mktemp("run")
    job.record(path)
    return job, path, job.record().scores(job.queries)


@pytest.fixture
def path(stored, tmp_path):
    return shutil.copytree(stored[1], tmp_path / "run")


def test_it_opens_again_with_an_untrained_model(stored, path):
    job, _, scores = stored
    run = opened(job, path)
    assert repr(run) == "Run(36 steps, 24 training examples)"
    assert torch.equal(run.scores(job.queries), scores)
    assert_same_model(run.rerun(), job.model)
    assert {file.suffix for file in path.iterdir()} == {"", ".log", ".safetensors"}


def test_format_1_opens(tmp_path):
    """It holds the first two epochs of a job, and beside it lie that job's queries and their scores."""
    run = opened(job_of(), shutil.copytree(FIXTURE / "run", tmp_path / "run"))
    queries, scores = fgrad.load(FIXTURE / "scores.safetensors")
    torch.testing.assert_close(run.scores(queries), scores)


def test_the_way_back_goes_on_where_it_was_cut_off(stored, path, monkeypatch):
    job, _, scores = stored
    steps, original = [], unrolling.Unrolling._step_back

    def step_back(self, step, trace, *args):
        steps.append(trace.number)
        if len(steps) == 25:
            raise KeyboardInterrupt
        return original(self, step, trace, *args)

    monkeypatch.setattr(unrolling.Unrolling, "_step_back", step_back)
    with pytest.raises(KeyboardInterrupt):
        opened(job, path).scores(job.queries)
    assert torch.equal(opened(job, path).scores(job.queries), scores)
    assert steps[25:] == list(reversed(range(16)))


@pytest.mark.parametrize("cut", [0, 5, 3000])
def test_training_resumes_after_a_kill_that_tore_the_log(cut, tmp_path):
    job = job_of()
    batches = [tuple(tensor[n : n + 6] for tensor in job.data) for n in range(0, 24, 6)]

    def train(path, saved=None, epochs=range(6)):
        model, optimizer, _ = job.parts()
        run = fgrad.influence.record(model, optimizer, batches, entropy, path)
        if saved:
            model.load_state_dict(saved[0]), optimizer.load_state_dict(copy.deepcopy(saved[1]))
        for epoch in epochs:
            torch.manual_seed(epoch)
            for batch in run.loader:
                plain_step(model, optimizer, batch)
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict())) if epoch == 2 else saved
        return run, saved

    saved = train(tmp_path, epochs=range(5))[1]
    log = max(tmp_path.glob("*.log"))
    log.write_bytes(log.read_bytes()[: log.stat().st_size - cut])
    with pytest.raises(fgrad.influence.ReplayError, match="state of the optimizer"):
        train(
            shutil.copytree(tmp_path, tmp_path.with_suffix(".copy")), (saved[0], job.parts()[1].state_dict())
        )
    resumed, whole = train(tmp_path, saved, range(3, 6))[0], train(None)[0]
    assert torch.equal(resumed.scores_by_epoch(job.queries), whole.scores_by_epoch(job.queries))
    assert (tmp_path / "replaced-1" / log.name).exists()


@pytest.mark.parametrize("writes", [0, 1, 20])
def test_a_full_disk_does_not_end_training(stored, writes, tmp_path, monkeypatch):
    job, _, scores = stored
    count = itertools.count()

    def filling(original):
        def write(*args):
            if next(count) >= writes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*args)

        return write

    with monkeypatch.context() as patch:
        for name in ("save", "to_bytes"):
            patch.setattr(journal.trees, name, filling(getattr(journal.trees, name)))
        with pytest.warns(fgrad.FgradWarning, match="No space left"):
            run = job.record(tmp_path)
    assert torch.equal(run.scores(job.queries), scores)
    with pytest.raises(
        (fgrad.influence.ReplayError, ValueError), match=r"broke off after 17|No step has been"
    ):
        opened(job, tmp_path).scores(job.queries)


def test_another_run_leaves_the_folder_alone(stored, path):
    before = {file: file.read_bytes() for file in path.iterdir()}
    with pytest.raises(ValueError, match=r'another model: "1\.weight"'):
        Job().record(path)
    with pytest.raises(ValueError, match="on 24 examples, but there are 30"):
        job_of(make_data=lambda count=30: classes(count)).record(path)
    other = job_of()
    other.start[0].weight.data += 1
    with pytest.raises(ValueError, match="at none of them"):
        other.record(path)
    assert {file: file.read_bytes() for file in path.iterdir()} == before


def test_a_look_at_the_untrained_model_leaves_the_folder_alone(stored, path):
    model, optimizer, loader = stored[0].parts()
    run = fgrad.influence.record(model, optimizer, loader, entropy, path)
    for batch in itertools.islice(run.loader, 3):
        optimizer.zero_grad()
        entropy(model, *batch).backward()
    assert run.steps == opened(stored[0], path).steps == 36


def test_damage_is_named(stored, path):
    job = stored[0]
    log = path / "steps-00000016.log"
    data = bytearray(log.read_bytes())
    data[4000] ^= 1
    log.write_bytes(data)
    with pytest.raises(fgrad.StorageError, match="Step 16 in"):
        opened(job, path).scores(job.queries)
    log.unlink()
    with pytest.raises(fgrad.StorageError, match="lacks steps 16 to 31"):
        opened(job, path)
    fgrad.save(path / "run.safetensors", {"version": 2})
    with pytest.raises(fgrad.StorageError, match="Upgrade fgrad"):
        opened(job, path)
    (path / "run.safetensors").unlink()
    with pytest.raises(fgrad.StorageError, match="other files"):
        opened(job, path)
