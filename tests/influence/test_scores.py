import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fgrad._dataset import progress
from fgrad.influence import fit
from tests import truth

pytestmark = pytest.mark.usefixtures("float64")


def classify(forward, x, y):
    return F.cross_entropy(forward(x), y)


def first_logit(forward, x, y):
    return forward(x)[:, 0].sum()


def linear(w, x):
    return (x @ w).sum()


class Task:
    def __init__(self):
        self.model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 4))
        self.loss, self.params = truth.functional(self.model, classify, ["0.weight", "3"])
        self.data, self.queries = ((torch.randn(n, 2, 4), torch.randint(4, (n,))) for n in (11, 5))

    def rows(self, batch, method="dot", loss=classify):
        rows = truth.flat(truth.model_loop(lambda: self.model, loss, batch, list(self.params))[1], 1)
        return F.normalize(rows) if method == "cos" else rows

    def scores(self, method="dot", measure=classify):
        return self.rows(self.queries, method, measure) @ self.rows(self.data, method).T

    def fit(self, method="dot", **options):
        return fit(self.loss, self.params, self.data, method=method, **options)


@pytest.fixture
def task(float64):
    return Task()


@pytest.mark.parametrize("method", ["dot", "cos"])
@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_matches_the_loop(task, method, batch_size):
    found, expected = task.fit(method, batch_size=batch_size), task.scores(method)
    truth.assert_close(found.scores(task.queries), expected)
    truth.assert_close(found.self_influence(), task.rows(task.data, method).square().sum(1))
    for largest in (True, False):
        values, indices = found.top_k(task.queries, 6, largest=largest)
        truth.assert_close(values, expected.topk(6, largest=largest).values)
        assert torch.equal(indices, expected.topk(6, largest=largest).indices)


def test_measure(task):
    measure, _ = truth.functional(task.model, first_logit, list(task.params))
    expected = task.scores(measure=first_logit)
    truth.assert_close(task.fit().scores(task.queries, measure), expected)
    assert torch.equal(task.fit().top_k(task.queries, 2, measure).indices, expected.topk(2).indices)


def test_queries_that_do_not_fit_at_once(task, monkeypatch):
    monkeypatch.setattr("fgrad.influence.queries.QUERY_BYTES", 0)
    found = task.fit(batch_size=2)
    truth.assert_close(found.scores(task.queries), task.scores())
    assert torch.equal(found.top_k(task.queries, 3).indices, task.scores().topk(3).indices)


def test_top_k_never_holds_all_scores():
    class Largest(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.count = max(self.count, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    found = fit(linear, torch.ones(2), torch.randn(1000, 2), method="dot", batch_size=50)
    with Largest() as largest:
        found.top_k(torch.randn(40, 2), 3)
    assert largest.count == 40 * (50 + 3)


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_ties_go_by_index(batch_size):
    found = fit(linear, torch.ones(2), torch.ones(50, 2), method="dot", batch_size=batch_size)
    assert found.top_k(torch.ones(1, 2), 20).indices.tolist() == [list(range(20))]


def test_cosine_of_a_zero_gradient_is_zero():
    x = torch.tensor([[0.0, 0.0], [0.0, 2.0]])
    found = fit(linear, torch.ones(2), x, method="cos")
    assert found.scores(x).tolist() == [[0, 0], [0, 1]]
    assert found.self_influence().tolist() == [0, 1]


def test_complex_parameters_give_real_scores():
    def loss(params, x):
        return (x @ params["w"]).abs().square().sum()

    params, x = {"w": torch.randn(3, dtype=torch.complex128)}, torch.randn(4, 3, dtype=torch.complex128)
    rows = torch.view_as_real(truth.function_loop(loss, params, (x,))[1]["w"]).flatten(1)
    truth.assert_close(fit(loss, params, x, method="dot").scores(x), rows @ rows.T)


def test_params_are_a_snapshot_and_nothing_passed_in_changes(task):
    before, expected = copy.deepcopy((task.params, task.data, task.queries)), task.scores()
    found = task.fit()
    found.scores(task.queries)
    torch.testing.assert_close((task.params, task.data, task.queries), before, rtol=0, atol=0)
    task.params["3.weight"].zero_()
    truth.assert_close(found.scores(task.queries), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_results_carry_no_graph(mode):
    w, scale, x = (torch.randn(shape, requires_grad=True) for shape in [(2,), (), (3, 2)])
    with mode():
        found = fit(lambda w, x: scale * linear(w, x), w, x, method="dot")
        results = [found.scores(x), found.top_k(x, 1).values, found.self_influence()]
    truth.assert_close(results[0], scale**2 * x @ x.T)
    assert not any(result.requires_grad for result in results)
    assert w.grad is scale.grad is x.grad is None


@pytest.mark.parametrize("method", ["dot", "cos"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e200])
def test_non_finite_gradients_name_the_example(method, value):
    good, bad = torch.ones(9, 2), torch.ones(9, 2)
    bad[6, 1] = value
    found = fit(linear, torch.ones(2), bad, method=method, batch_size=4)
    with pytest.raises(FloatingPointError, match="training example 6 "):
        found.scores(good * 1e150)
    with pytest.raises(FloatingPointError, match="training example 6 "):
        found.self_influence()
    with pytest.raises(FloatingPointError, match="query 6 "):
        fit(linear, torch.ones(2), good * 1e150, method=method, batch_size=4).top_k(bad, 1)


def test_a_non_finite_table_row_that_no_query_touches_is_found():
    def loss(table, ids, weights):
        return (F.embedding(ids, table)[:, 0] * weights).sum()

    found = fit(loss, torch.ones(50, 2), (torch.arange(3), torch.tensor([1, 1, torch.nan])), method="dot")
    with pytest.raises(FloatingPointError, match="training example 2 "):
        found.scores((torch.arange(1), torch.ones(1)))


def warnings_of_two_calls(found, queries, measure=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found.scores(queries, measure)
        found.self_influence()
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


def test_one_warning_for_the_leaves_that_no_batch_reaches():
    def loss(params, x):
        return linear(params["rare" if x.sum() > 0 else "usual"], x)

    x = torch.tensor([[-1.0], [-1.0], [1.0], [-1.0]])
    params = {name: torch.ones(1) for name in ("rare", "spare", "usual")}
    [message] = warnings_of_two_calls(fit(loss, params, x, method="dot", batch_size=1), x[:1])
    assert 'never reaches "spare",' in message


def test_one_warning_for_batch_statistics():
    loss, params = truth.functional(nn.BatchNorm1d(2), lambda forward, x: forward(x).tanh().sum())
    x = torch.randn(4, 2, 3)
    [message] = warnings_of_two_calls(fit(loss, params, x, method="dot", batch_size=2), x)
    assert "batch statistics" in message


def test_one_warning_for_the_plain_loop():
    def loss(w, matrix):
        try:
            return linear(w, torch.linalg.cholesky(matrix))
        except torch.linalg.LinAlgError:
            return linear(w, matrix)

    x = torch.eye(2) * torch.tensor([4.0, -1.0, 9.0, -2.0])[:, None, None]
    [message] = warnings_of_two_calls(fit(loss, torch.ones(2), x, method="dot", batch_size=2), x)
    assert "plain loop" in message


def test_a_measure_that_ignores_params_is_reported():
    w, x = torch.ones(2), torch.eye(2)
    [message] = warnings_of_two_calls(fit(linear, w, x, method="dot"), x, lambda _, x: linear(w, x))
    assert "measure reaches none" in message


@pytest.mark.parametrize(("is_long", "is_wanted"), [(True, True), (True, False), (False, True)])
def test_only_long_work_shows_progress(is_long, is_wanted, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0 if is_long else 600)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fit(linear, torch.ones(3), torch.eye(3), method="dot", batch_size=1, progress=is_wanted).self_influence()
    assert ("1/3" in capsys.readouterr().err) == (is_long and is_wanted)


def test_bad_arguments():
    w, x = torch.ones(2), torch.eye(2)
    with pytest.raises(ValueError, match='Did you mean "cos"'):
        fit(linear, w, x, method="cosine")
    with pytest.raises(ValueError, match="batch_size must be a positive"):
        fit(linear, w, x, method="dot", batch_size=0)
    with pytest.raises(ValueError, match="params is empty"):
        fit(linear, {}, x, method="dot")
    with pytest.raises(TypeError, match="make_functional"):
        fit(linear, nn.Linear(2, 1), x, method="dot")
    with pytest.raises(ValueError, match="k is 3, but data has 2 examples"):
        fit(linear, w, x, method="dot").top_k(x, 3)
    with pytest.raises(ValueError, match="k must be a positive"):
        fit(linear, w, x, method="dot").top_k(x, 0)
