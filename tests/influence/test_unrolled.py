"""`unrolled`, against autograd through a naive training loop, finite differences and real retraining."""

import importlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fgrad
from fgrad import optim
from fgrad.influence import replay
from fgrad.influence.unrolled import unrolled

pytestmark = pytest.mark.usefixtures("float64")
module = importlib.import_module("fgrad.influence.unrolled")

SGD, KEY = optim.sgd(0.3), fgrad.random.key(0)
# With a repeated index, a lone example, and an example that no step uses.
BATCHES = [[0, 1, 2], [3, 4, 5, 3], [6], [5, 0], [2, 6, 1]]


def loss(params, x, y):
    hidden = (x @ params["a"]).tanh()
    return F.cross_entropy(hidden @ params["b"], y) + 0.05 * params["a"].square().sum()


def examples(count):
    return torch.randn(count, 3), torch.randint(2, (count,))


@pytest.fixture
def problem():
    return {"a": torch.randn(3, 4), "b": torch.randn(4, 2)}, examples(8), examples(3)


def each(function, params, data):
    return torch.stack([function(params, *(t[i : i + 1] for t in data)) for i in range(len(data[0]))])


def train(params, data, optimizer, weights, loss=loss, extra=lambda step, index: ()):
    params = {name: p.clone().requires_grad_() for name, p in params.items()}
    state = optimizer.init(params)
    for step, batch in enumerate(BATCHES):
        total = sum(weights[i] * loss(params, *(t[i : i + 1] for t in data), *extra(step, i)) for i in batch)
        mean = total / weights[batch].sum() if len(batch) > 1 else total
        grads = torch.autograd.grad(mean, list(params.values()), create_graph=True)
        updates, state = optimizer.update(dict(zip(params, grads, strict=True)), state, params)
        params = optim.apply_updates(params, updates)
    return params


def naive_scores(params, data, optimizer, queries, measure=loss, **options):
    weights = torch.ones(len(data[0]), requires_grad=True)
    values = each(measure, train(params, data, optimizer, weights, **options), queries)
    return -torch.stack([torch.autograd.grad(value, weights, retain_graph=True)[0] for value in values])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD,
        optim.sgd(optim.linear_schedule(0.3, 0.05, 4), momentum=0.9, nesterov=True),
        optim.chain(optim.clip_by_global_norm(0.2), optim.adamw(0.05, weight_decay=0.1, mask="a")),
        optim.rmsprop(0.02, centered=True, momentum=0.5),
    ],
    ids=["sgd", "momentum and schedule", "clipped adamw", "rmsprop"],
)
def test_matches_autograd_through_the_loop(problem, optimizer):
    params, data, queries = problem
    run = unrolled(loss, params, data, optimizer, batches=BATCHES, smoothing=0)
    assert_close(run.params, train(params, data, optimizer, torch.ones(8)))
    assert_close(run.scores(queries), naive_scores(params, data, optimizer, queries))


def test_matches_finite_differences(problem):
    params, data, queries = problem
    adam, shift = optim.adam(0.05), 1e-6 * torch.randn(8)
    less, more = (each(loss, train(params, data, adam, 1 + s), queries).detach() for s in (-shift, shift))
    scores = unrolled(loss, params, data, adam, batches=BATCHES, smoothing=0).scores(queries)
    torch.testing.assert_close(scores @ shift, (less - more) / 2, rtol=1e-5, atol=0)


def test_predicts_retraining_without_an_example():
    def measure(w, x, y):
        return F.binary_cross_entropy_with_logits(x @ w, y)

    def decayed(w, x, y):
        return measure(w, x, y) + 0.1 * w.square().sum()

    x = torch.randn(68, 3)
    y = (x.sum(1) + torch.randn(68) > 0).double()
    data, queries, start = (x[:64], y[:64]), (x[64:], y[64:]), torch.ones(3)
    run = unrolled(decayed, start, data, optim.sgd(0.1, 0.5), epochs=4, batch_size=32, key=KEY)

    def retrained(without):
        w = start.clone().requires_grad_()
        optimizer = torch.optim.SGD([w], 0.1, 0.5)
        for batch in run.batches:
            optimizer.zero_grad()
            decayed(w, x[batch[batch != without]], y[batch[batch != without]]).backward()
            optimizer.step()
        return each(measure, w.detach(), queries)

    real = (torch.stack([retrained(i) for i in range(64)]) - retrained(-1)).T.flatten()
    predicted = run.scores(queries, measure).flatten()
    assert torch.corrcoef(torch.stack([real, predicted]))[0, 1] > 0.999
    assert 0.95 < real @ predicted / (predicted @ predicted) < 1.1


def test_dropout_has_a_key_for_each_example_and_step(problem):
    _, data, queries = problem
    model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.5), nn.LayerNorm(6), nn.Linear(6, 2))
    apply, params, _ = fgrad.nn.make_functional(model)

    def noisy(params, x, y, key):
        return F.cross_entropy(apply.using(key=key)(params, x), y)

    def measure(params, x, y):
        return F.cross_entropy(apply.using(train=False)(params, x), y)

    def keys(step, index):
        return [fgrad.random.fold_in(fgrad.random.fold_in(KEY, step), index)]

    run = unrolled(noisy, params, data, SGD, batches=BATCHES, dropout_key=KEY)
    weights, shift = torch.ones(8), 1e-6 * torch.randn(8)
    less, more = (
        each(measure, train(params, data, SGD, weights + s, noisy, keys), queries).detach()
        for s in (-shift, shift)
    )
    torch.testing.assert_close(run.scores(queries, measure) @ shift, (less - more) / 2, rtol=1e-5, atol=0)
    with pytest.raises(TypeError, match="Pass measure="):
        run.scores(queries)

    fixed = fgrad.random.split(KEY, 8)
    run = unrolled(noisy, params, (*data, fixed), SGD, batches=BATCHES)
    assert_close(run.params, train(params, (*data, fixed), SGD, weights, noisy))


def test_reductions_and_top_k(problem):
    params, data, queries = problem
    run = unrolled(loss, params, data, SGD, batches=BATCHES)
    scores = run.scores(queries)
    assert_close(run.scores(queries, reduction="sum"), scores.sum(0, keepdim=True))
    assert_close(tuple(run.top_k(queries, 3)), tuple(scores.topk(3)))
    worst = run.top_k(queries, 2, largest=False, reduction="mean")
    assert_close(tuple(worst), tuple(scores.mean(0, keepdim=True).topk(2, largest=False)))


def test_memory_limits_change_nothing(problem, monkeypatch):
    params, data, queries = problem
    adam = optim.adam(0.05)
    expected = naive_scores(params, data, adam, queries)
    monkeypatch.setattr(replay, "CHECKPOINT_BYTES", 0)
    monkeypatch.setattr(module, "ACTIVATION_BYTES", 1)
    monkeypatch.setattr(module, "GROUP_BYTES", 1000)
    run = unrolled(loss, params, data, adam, batches=BATCHES, smoothing=0)
    assert [len(group) for group in run._groups(queries, None, None)] == [2, 1]
    assert_close(run.scores(queries), expected)
    assert_close(run.scores(queries, reduction="mean"), expected.mean(0, keepdim=True))


def test_states_held_grow_like_the_root_of_the_steps():
    def most_held(steps):
        alive, counts = weakref.WeakSet(), []

        class Token:
            pass

        def update(grads, state, params=None):
            counts.append(len(alive))
            alive.add(token := Token())
            return -0.1 * grads, token

        optimizer = optim.GradientTransformation(lambda params: Token(), update)
        x = torch.randn(2)
        run = unrolled(lambda w, x: (w - x).square().mean(), x[0], x, optimizer, batches=[[0, 1]] * steps)
        run.scores(x[:1])
        return max(counts)

    assert most_held(16) <= 2 * 4 + 2
    assert 12 <= most_held(144) <= 2 * 12 + 2


@pytest.mark.parametrize("steps", [1, 2, 7, 1000])
@pytest.mark.parametrize(("state_bytes", "limit", "replays"), [(1, 64, 1), (2**25, 30, 2), (2**30, 16, 6)])
def test_large_states_get_more_levels(steps, state_bytes, limit, replays):
    alive, counts = weakref.WeakSet(), []

    class State:
        def __init__(self, step):
            self.step = step
            alive.add(self)
            counts.append(len(alive))

    def advance(step, state):
        assert state.step == step
        return State(step + 1)

    checkpoints = replay.Checkpoints(steps, state_bytes)
    assert checkpoints.run(State(0), advance).step == steps
    seen = [(step, state.step) for step, state in checkpoints.backwards(advance)]
    assert seen == [(step, step) for step in reversed(range(steps))]
    assert max(counts) <= limit + 1
    assert len(counts) <= 1 + steps * (1 + replays)


def by_name(params, batch):
    return loss(params, batch["x"], batch["y"])


def by_label(params, x, labels):
    return loss(params, x, torch.tensor(["ab".index(label) for label in labels]))


def padded(items):
    rows, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack(labels)


def ragged(x, y):
    rows = [row.expand(1 + i % 3, 3) / (1 + i % 3) for i, row in enumerate(x)]
    return DataLoader(list(zip(rows, y, strict=True)), 2, shuffle=True, drop_last=True, collate_fn=padded)


@pytest.mark.parametrize(
    ("function", "form", "in_axes"),
    [
        (loss, lambda x, y: (x.numpy(), y.numpy()), 0),
        (by_name, lambda x, y: {"x": x, "y": y}, 0),
        (loss, TensorDataset, 0),
        (lambda params, x, y: loss(params, x.sum(1), y), ragged, 0),
        (by_label, lambda x, y: (x, ["ab"[label] for label in y]), 0),
        (
            lambda params, x, y, s: loss(params, x.T * s, y),
            lambda x, y: (x.T, y, torch.ones(3)),
            (1, 0, None),
        ),
    ],
    ids=["numpy", "mapping", "dataset", "ragged loader", "strings", "in_axes"],
)
def test_forms_of_data(problem, function, form, in_axes):
    params, data, queries = problem
    before = torch.get_rng_state()
    run = unrolled(function, params, form(*data), SGD, batches=BATCHES, in_axes=in_axes)
    assert_close(run.scores(form(*queries)), naive_scores(params, data, SGD, queries))
    assert torch.equal(torch.get_rng_state(), before)


def test_epochs_are_shuffled_by_the_key(problem):
    params, data, _ = problem
    run = unrolled(loss, params, DataLoader(TensorDataset(*data), 3), SGD, epochs=2, key=KEY)
    assert [len(batch) for batch in run.batches] == [3, 3, 2] * 2
    first, second = torch.cat(run.batches[:3]).tolist(), torch.cat(run.batches[3:]).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(8))
    assert_close(unrolled(loss, params, data, SGD, batches=run.batches).params, run.params)
    other = unrolled(loss, params, data, SGD, epochs=2, batch_size=3, key=fgrad.random.key(1))
    assert torch.cat(other.batches[:3]).tolist() != first
    assert_close(run.losses[0], loss(params, *(t[run.batches[0]] for t in data)))
    assert repr(run) == "Unrolled(6 steps, 8 training examples, 20 parameters in 2 tensors)"


def test_nothing_is_shared_or_changed(problem):
    params, data, queries = problem
    expected = naive_scores(params, data, SGD, queries)
    copies = fgrad.tree.map(torch.clone, problem)

    def writing(params, x, y):
        return loss(params, x.mul_(2) / 2, y)

    run = unrolled(writing, fgrad.tree.map(nn.Parameter, params), data, SGD, batches=BATCHES)
    with torch.inference_mode():
        assert_close(run.scores(queries), expected)
    assert_close(problem, copies)
    params["a"].zero_()
    run.params["a"].zero_()
    assert_close(scores := run.scores(queries), expected)
    assert not scores.requires_grad
    assert not run.params["b"].requires_grad


def test_a_loss_that_leaves_torch(problem):
    params, data, queries = problem

    def through_numpy(params, x, y):
        return loss(params, torch.tensor(x.numpy()), y)

    run = unrolled(through_numpy, params, data, SGD, batches=BATCHES)
    assert_close(run.scores(queries), naive_scores(params, data, SGD, queries))


@pytest.mark.slow
def test_jit_gives_the_same_scores(problem):
    params, data, queries = problem
    adam = optim.adam(0.05)
    plain, compiled = (
        unrolled(loss, params, data, adam, epochs=2, batch_size=4, key=KEY, jit=jit) for jit in (False, True)
    )
    assert_close(compiled.scores(queries), plain.scores(queries))


def test_a_summed_loss_is_descended_as_a_sum(problem):
    params, data, _ = problem

    def summed(params, x, y):
        return loss(params, x, y) * len(x)

    run = unrolled(summed, params, data, fgrad.optim.sgd(0.1), batches=[range(5)])
    grads = fgrad.grad(summed)(params, *(tensor[:5] for tensor in data))
    assert_close(run.params, fgrad.tree.sub(params, fgrad.tree.scale(grads, 0.1)))


def test_non_finite_values_name_their_place(problem):
    params, (x, y), queries = problem
    run = unrolled(loss, params, (x, y), SGD, batches=BATCHES)
    queries[0][2] = torch.nan
    with pytest.raises(FloatingPointError, match="query 2"):
        run.scores(queries)
    x[4] = torch.nan
    with pytest.raises(FloatingPointError, match="At step 1, the loss of training example 4"):
        unrolled(loss, params, (x, y), SGD, batches=BATCHES)

    def power(exponent):
        return lambda w, x: (w * x).pow(exponent).mean()

    x, one = torch.tensor([1.0, 0.0]), torch.ones(())
    with pytest.raises(FloatingPointError, match=r"Step 1 made the parameters .* examples: 1\."):
        unrolled(power(0.5), one, x, SGD, batches=[[0], [1]])
    with pytest.raises(FloatingPointError, match="derivative is not finite at step 0"):
        unrolled(power(1.5), one, x, SGD, batches=[[0], [1], [0]]).scores(x[:1])


def test_changed_data_is_noticed(problem):
    params, data, queries = problem
    run = unrolled(loss, params, data, SGD, batches=BATCHES)
    data[0][1] += 1
    with pytest.raises(RuntimeError, match="Tensor 0 of the data has been changed"):
        run.scores(queries)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*examples(4), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"batches": None}, TypeError, "lacks epochs and batch_size and key"),
        ({"batches": None, "epochs": 1, "batch_size": 2}, TypeError, "lacks key"),
        ({"batches": None, "epochs": 0}, ValueError, "epochs must be a positive integer"),
        ({"batches": None, "epochs": 1, "batch_size": 2, "key": 0}, TypeError, "Expected a key"),
        ({"epochs": 2}, TypeError, "leave out epochs"),
        ({"batches": 4}, TypeError, "batches is"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": [[0], []]}, ValueError, r"batches\[1\] is empty"),
        ({"batches": [0, 1]}, TypeError, r"batches\[0\] .* not a row of integers"),
        ({"batches": [[True, False]]}, TypeError, "not a row of integers"),
        ({"batches": ["ab"]}, TypeError, r"batches\[0\] is"),
        ({"batches": [[0], [8]]}, IndexError, r"batches\[1\] has the index 8"),
        ({"batches": [[-1]]}, IndexError, "index -1"),
        ({"data": Stream()}, TypeError, "picks examples by index"),
        ({"smoothing": -1}, ValueError, "smoothing must be finite and at least 0"),
        ({"smoothing": float("nan")}, ValueError, "smoothing must be finite"),
        ({"smoothing": True}, TypeError, "smoothing must be a number"),
        ({"params": {}}, ValueError, "params is empty"),
        ({"optimizer": torch.optim.SGD}, TypeError, "one from fgrad.optim"),
        ({"loss": lambda params, x, y: x @ params["a"]}, ValueError, "must be a scalar"),
        ({"loss": lambda params, x, y: loss(params, F.dropout(x), y)}, RuntimeError, "key"),
    ],
)
def test_bad_input(problem, changes, error, message):
    given = {"loss": loss, "params": problem[0], "data": problem[1], "optimizer": SGD, "batches": BATCHES}
    with pytest.raises(error, match=message):
        unrolled(**given | changes)


def test_bad_questions(problem):
    params, data, queries = problem
    run = unrolled(loss, params, data, SGD, batches=BATCHES)
    with pytest.raises(ValueError, match="reduction must be"):
        run.scores(queries, reduction="max")
    with pytest.raises(ValueError, match="k is 9"):
        run.top_k(queries, 9)
