"""Loops as people write them, and loops that are not what they claim."""

import copy
import gc
import io
import itertools
import signal
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad.influence import ReplayError
from fgrad.influence.recording import keeper
from tests.influence.recording.loops import Job, N, assert_same_model, classes, entropy, mlp

DIRECTION = torch.randn(N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def plain_step(model, optimizer, batch, loss=entropy):
    optimizer.zero_grad()
    loss(model, *batch).backward()
    optimizer.step()


def started(job=None, loss=None):
    job = job or Job(lambda: mlp(nn.Dropout(0.2)))
    model, optimizer, loader = job.parts()
    return (
        job,
        model,
        optimizer,
        fgrad.influence.record(model, optimizer, loader, loss or job.loss, smoothing=0),
    )


def assert_explains(run, job, model):
    assert_same_model(run.rerun(), model)
    torch.testing.assert_close(run.scores(job.queries) @ DIRECTION, job.slope(run.rerun, DIRECTION))


def with_closure(model, optimizer, loader, queries):
    for batch in loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            (value := entropy(model, *batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            return value

        optimizer.step(closure)


def evaluating_first(model, optimizer, loader, queries):
    for batch in loader:
        entropy(model.eval(), *queries)
        torch.rand(3)
        plain_step(model.train(), optimizer, batch)


def skipping(model, optimizer, loader, queries):
    for number, batch in enumerate(loader):
        if number != 1:
            plain_step(model, optimizer, batch)


def drawing_ahead(model, optimizer, loader, queries):
    batches = iter(loader)
    while pair := list(itertools.islice(batches, 2)):
        optimizer.zero_grad(set_to_none=False)
        for batch in pair:
            (0.5 * entropy(model, *batch)).backward()
        optimizer.step()


def one_batch_at_a_time(model, optimizer, loader, queries):
    for _ in range(3):
        plain_step(model, optimizer, next(iter(loader)))


def dropping_leftovers(model, optimizer, loader, queries):
    optimizer.zero_grad()
    for number, batch in enumerate(loader, 1):
        entropy(model, *batch).backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


def beside_another_model(model, optimizer, loader, queries):
    other = mlp()
    for batch in loader:
        plain_step(other, torch.optim.SGD(other.parameters(), 0.1), batch)
        plain_step(model, optimizer, batch)
        torch.save(copy.deepcopy(model), io.BytesIO())


def freezing_and_annealing(model, optimizer, loader, queries):
    for number, batch in enumerate(loader):
        model[0].requires_grad_(number % 2 == 0)
        model[1].p = 0.1 * number
        plain_step(model, optimizer, batch)


@pytest.mark.parametrize(
    "epoch",
    [
        with_closure,
        evaluating_first,
        skipping,
        drawing_ahead,
        one_batch_at_a_time,
        dropping_leftovers,
        beside_another_model,
        freezing_and_annealing,
    ],
)
def test_ordinary_loops(epoch):
    job, model, optimizer, run = started()
    backward = torch.autograd.backward
    for _ in range(2):
        epoch(model, optimizer, run.loader, job.queries)
    assert_explains(run, job, model)
    run.stop()
    assert torch.autograd.backward is backward
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_number_that_the_loop_anneals_is_recorded():
    def loss(model, x, y):
        return entropy(model, x, y) + beta * model(x).square().mean()

    _, model, optimizer, run = started(Job(loss=loss))
    for beta in (0.0, 0.5):  # noqa: B007
        for batch in run.loader:
            plain_step(model, optimizer, batch, loss)
    beta = 9.0
    assert_same_model(run.rerun(), model)
    assert beta == 9.0


def test_parameters_that_join_later_and_questions_in_between():
    job, model, optimizer, run = started(
        Job(make_optimizer=lambda m: torch.optim.Adam(m[-1].parameters(), 0.01))
    )
    for epoch in range(2):
        if epoch:
            optimizer.add_param_group({"params": model[0].parameters()})
        for batch in run.loader:
            plain_step(model, optimizer, batch)
        assert_explains(run, job, model)


def test_going_back_to_an_earlier_state():
    job, model, optimizer, run = started()
    for batch in run.loader:
        plain_step(model, optimizer, batch)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(2):
        model.load_state_dict(saved[0]), optimizer.load_state_dict(copy.deepcopy(saved[1]))
        for batch in run.loader:
            plain_step(model, optimizer, batch)
    assert run.steps == 8
    assert_explains(run, job, model)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_with_a_scaler_that_skips_steps(is_fused, clips, is_inside):
    def loss(model, x, y):
        with torch.autocast("cpu", torch.float16, enabled=is_inside or torch.is_autocast_enabled("cpu")):
            output = model(x.float())
        return F.cross_entropy(output.float(), y)

    def train(loader):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
        for batch in itertools.chain.from_iterable(itertools.repeat(loader, 4)):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=not is_inside):
                value = loss(model, *batch)
            scaler.scale(value).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

    job = Job(lambda: mlp().float(), loss, lambda m: torch.optim.AdamW(m.parameters(), 0.01, fused=is_fused))
    plain, optimizer, loader = job.parts()
    model = plain
    train(loader)
    model, optimizer, loader = job.parts()
    train((run := fgrad.influence.record(model, optimizer, loader, loss)).loader)
    assert run.steps == 16 > next(iter(optimizer.state.values()))["step"]
    assert_same_model(model, plain)
    assert_same_model(run.rerun(), plain)
    assert run.check(job.queries, reruns=8, size=2).correlation > 0.8


def other_loss(model, optimizer, batch):
    plain_step(model, optimizer, batch, lambda *args: entropy(*args) + 1e-2 * model[0].weight.square().sum())


def no_zeroing(model, optimizer, batch):
    entropy(model, *batch).backward()
    optimizer.step()


def noisy_gradients(model, optimizer, batch):
    optimizer.zero_grad()
    entropy(model, *batch).backward()
    model[0].weight.grad.mul_(2)
    optimizer.step()


def clamping(model, optimizer, batch):
    plain_step(model, optimizer, batch)
    model[0].weight.data.clamp_(-0.1, 0.1)


def twice(model, optimizer, batch):
    optimizer.zero_grad()
    for _ in range(2):
        entropy(model, *batch).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (other_loss, "the loop descended a loss of"),
        (lambda m, o, batch: plain_step(m, o, (batch[0] * 2, batch[1])), "augmentation"),
        (no_zeroing, "zero_grad"),
        (noisy_gradients, 'the gradient of "0.weight"'),
        (clamping, "parameters were changed"),
        (twice, "no new batch"),
    ],
)
def test_a_step_that_cannot_be_reproduced_is_an_early_error(step, reason):
    job, model, optimizer, run = started()
    with pytest.raises(ReplayError, match=reason):
        list(step(model, optimizer, batch) for batch in itertools.islice(run.loader, 2))  # noqa: C400
    with pytest.raises(ReplayError, match=reason):
        run.scores(job.queries)
    plain_step(model, optimizer, job.queries)  # nothing of the recording is in its way


def test_the_wrong_loader_and_the_wrong_model():
    job, model, optimizer, _run = started()
    with pytest.raises(ReplayError, match=r"no new batch of run\.loader"):
        plain_step(model, optimizer, job.queries)
    job, model, optimizer, run = started(loss=lambda _, x, y: entropy(model, x, y))
    with pytest.raises(ReplayError, match="original model"):
        job.train(model, optimizer, run.loader)


def test_a_late_fault_ends_the_recording_but_not_the_training():
    job, model, optimizer, run = started(Job(epochs=3))
    job.train(model, optimizer, run.loader)
    before = copy.deepcopy(model)
    model[0].weight.data.mul_(0.5)
    with pytest.warns(fgrad.FgradWarning, match="Training goes on"):
        job.train(model, optimizer, run.loader)
    with pytest.raises(ReplayError, match=r"run\.until\(12\)"):
        run.scores(job.queries)
    assert_explains(run.until(12), job, before)


def test_what_changes_later_shows_in_a_spot_check_and_in_every_question(monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_SPOT_CHECK", 16)
    scale = torch.ones((), dtype=torch.float64)
    job, model, optimizer, run = started(Job(loss=lambda model, x, y: entropy(model, x * scale, y), epochs=3))
    job.train(model, optimizer, run.loader)
    run.scores(job.queries)
    scale += 0.5
    for question in (lambda: run.scores(job.queries), lambda: run.rerun(without=[1])):
        with pytest.raises(ReplayError, match="must stay as it was"):
            question()
    with pytest.warns(fgrad.FgradWarning, match="Step 0 cannot be reproduced"):
        job.train(model, optimizer, run.loader)


def test_optimizers_that_fgrad_cannot_differentiate():
    class Signed(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad.sign()

    with pytest.raises(TypeError, match="LBFGS"):
        Job(make_optimizer=lambda model: torch.optim.LBFGS(model.parameters())).record()
    with pytest.raises(ReplayError, match="Signed does not step by the rule"):
        Job(make_optimizer=lambda model: Signed(model.parameters())).record()
    with pytest.raises(ValueError, match="no parameter of the model"):
        Job(make_optimizer=lambda model: torch.optim.SGD(mlp().parameters())).record()


def test_what_the_way_back_cannot_follow_is_refused():
    job = Job(lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))))
    run = job.record()
    assert_same_model(run.rerun(without=[2]), job.retrained([2]), 1e-10)
    with pytest.raises(ValueError, match="Training changes the buffers"):
        run.scores(job.queries)
    job = Job(
        loss=lambda model, x, y: (
            (value := entropy(model, x, y)) * torch.tensor([value.item()] * 2).mean().add(0).exp()
        )
    )
    with pytest.raises(ValueError, match="not its real slope"):
        job.record().scores(job.queries)


def test_operations_without_a_second_derivative():
    def bags(count=N):
        return torch.randint(5, (count, 3)), classes(count)[1]

    job = Job(
        lambda: nn.Sequential(nn.EmbeddingBag(5, 4, sparse=True), mlp()).double(),
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.3),
        make_data=bags,
    )
    torch.testing.assert_close(
        job.record().scores(job.queries) @ DIRECTION, job.slope(job.retrained, DIRECTION)
    )


@pytest.mark.parametrize("betas", [(5.0, 2.0, 0.0), (0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)])
def test_a_coupling_that_is_switched_off_for_a_time(betas):
    settings = types.SimpleNamespace(beta=0.0)

    def loss(model, x, y):
        return entropy(model, x, y) + settings.beta * model(x).var(0).mean()

    job, model, optimizer, run = started(Job(loss=loss))
    for settings.beta in betas:
        for batch in run.loader:
            plain_step(model, optimizer, batch, loss)
    run.scores(job.queries, entropy)
    assert "interact" in repr(run)
    assert_same_model(run.rerun(), model)


def test_hooks_on_gradients_act_on_the_steps_alone():
    job, model, optimizer, run = started()
    model[0].weight.register_hook(lambda g: g.clamp(-0.05, 0.05))
    job.train(model, optimizer, run.loader)
    assert_explains(run, job, model)


def test_what_the_loss_logs_is_as_without_recording():
    def loss(model, x, y):
        log.append(entropy(model, x, y))
        return log[-1]

    log = []
    job = Job(loss=loss)
    job.record().scores(job.queries)
    assert len(log) == 8


def test_looking_at_the_model_afterwards_changes_nothing():
    job, model, optimizer, run = started(Job())
    backward = torch.autograd.backward
    job.train(model, optimizer, run.loader)
    best = copy.deepcopy(model.state_dict())
    job.train(model, optimizer, itertools.islice(run.loader, 3))
    for _ in zip(run.loader, range(1), strict=False):
        pass
    with torch.no_grad():
        [model(x) for x, _ in run.loader]
    assert torch.autograd.backward is backward
    model.load_state_dict(best)
    batch = next(iter(run.loader))
    for _ in range(2):
        entropy(model, *batch).backward()
    with pytest.warns(fgrad.FgradWarning, match=r"run\.until\(8\)"):
        run.scores(job.queries)
    assert run.steps > 8
    del run
    gc.collect()
    assert torch.autograd.backward is backward
    assert not nn.modules.module._global_forward_pre_hooks


def test_batches_drawn_ahead_that_the_model_does_not_get_as_they_are():
    job, model, optimizer, run = started(Job(loss=lambda model, x, y: entropy(model, x * 2, y)))
    batches = iter(run.loader)
    while pair := list(itertools.islice(batches, 2)):
        optimizer.zero_grad()
        for batch in pair:
            job.loss(model, *batch).backward()
        optimizer.step()
    assert_explains(run, job, model)


def test_a_compiled_loss():
    job, model, optimizer, run = started(Job(epochs=1))
    job.train(model, optimizer, run.loader, torch.compile(entropy, backend="eager", fullgraph=True))
    assert_same_model(run.rerun(), model)


def by_a_count(model, optimizer, batch):
    plain_step(model, optimizer, batch, lambda model, x, y: entropy(model, x, y) / x.abs().sum().item())


def in_train_mode(model, optimizer, batch):
    plain_step(model, optimizer, batch)
    with torch.no_grad():
        model(batch[0])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (by_a_count, "Move the factor into the loss"),
        (in_train_mode, "running statistics"),
        (
            lambda model, _, batch: plain_step(model, torch.optim.SGD(model.parameters()), batch),
            "did not step",
        ),
        (
            lambda model, *args: (plain_step(model, *args), model.frozen.data.add_(1)),
            "parameters were changed",
        ),
    ],
)
def test_what_would_make_scores_wrong_is_an_early_error(step, reason):
    job = Job(
        lambda: mlp(nn.BatchNorm1d(6)), make_optimizer=lambda model: torch.optim.SGD(model[0].parameters())
    )
    job.start.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
    _, model, optimizer, run = started(job)
    with pytest.raises(ReplayError, match=reason):
        list(step(model, optimizer, batch) for batch in run.loader)  # noqa: C400


def test_a_scaler_at_the_edge_of_overflow_changes_no_score():
    def loss(model, x, y):
        with torch.autocast("cpu", torch.float16):
            return F.mse_loss(model(x.float()).float(), x[:, :3].float())

    def scored(scale):
        job, model, optimizer, run = started(Job(lambda: mlp().float(), loss, epochs=1, batch_size=4))
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for batch in run.loader:
            optimizer.zero_grad()
            scaler.scale(loss(model, *batch)).backward()
            scaler.step(optimizer)
            scaler.update()
        if scaler.get_scale() == scale:  # else it has skipped a step
            check = run.check(job.queries, without=torch.arange(0, N, 2)[:, None])
            assert "interact" not in repr(run)
            return check.predicted, check.real

    highest = next(filter(None, (scored(2.0**power) for power in range(18, 10, -1))))
    torch.testing.assert_close(highest, scored(256.0), rtol=0.05, atol=2e-3)


def test_steps_that_move_one_row_of_a_table_are_told_apart():
    def rows(count=N):
        return torch.randint(1, 400, (count,)) * 10 + 1, classes(count)[1]

    job = Job(
        lambda: nn.Embedding(5000, 3).double(),
        make_optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1),
        make_data=rows,
        epochs=1,
    )
    job, model, optimizer, run = started(job)
    job.train(model, optimizer, run.loader)
    saved = copy.deepcopy(model.state_dict())
    job.train(model, optimizer, run.loader)
    model.load_state_dict(saved)
    with pytest.warns(fgrad.FgradWarning, match=r"until\(4\)"):
        run.scores(job.queries)


@pytest.fixture
def interruptible():
    """A job in the background starts with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_interrupts(monkeypatch):
    job, model, optimizer, run = started()
    job.train(model, optimizer, run.loader)
    append = run._recorder.journal.append
    with monkeypatch.context() as patch:
        patch.setattr(
            run._recorder.journal, "append", lambda step: (signal.raise_signal(signal.SIGINT), append(step))
        )
        with pytest.raises(KeyboardInterrupt):
            job.train(model, optimizer, run.loader)
    assert run.steps == 9
    assert_explains(run, job, model)
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    model.zero_grad()
    with pytest.raises(KeyboardInterrupt):
        job.train(model, optimizer, run.loader)
    with pytest.warns(fgrad.FgradWarning, match="half way"), pytest.raises(ReplayError, match="broke off"):
        run.scores(job.queries)
