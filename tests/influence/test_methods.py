"""Each method against its formula in dense matrices, and the exact ones against retraining."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad._factors import memory
from fgrad.influence import ensemble, fit, tracin
from fgrad.influence.methods import METHODS
from tests.dense_curvature import dense_fisher, dense_ggn, dense_hessian, gradients, small_network, unflat
from tests.truth import assert_close, flat, of_dense

pytestmark = pytest.mark.usefixtures("float64")
DAMPING = 0.3


class Task:
    """28 parameters. Only the weights decay, so the leaves differ in their shift."""

    def __init__(self, size=13):
        self.model, self.params = small_network()
        self.data, self.queries = ((torch.randn(n, 3), torch.arange(n) % 3) for n in (size, 4))
        self.size = size
        self.g, self.q = (gradients(self.loss, self.params, batch) for batch in (self.data, self.queries))
        self.decay = flat({name: torch.full_like(t, 0.1 * (t.ndim == 2)) for name, t in self.params.items()})

    def penalty(self, params):
        return 0.05 * (params["w1"].square().sum() + params["w2"].square().sum())

    def measure(self, params, x, y):
        return F.cross_entropy(self.model(params, x), y)

    def loss(self, params, x, y):
        return self.measure(params, x, y) + self.penalty(params)

    def fit(self, method, damping=DAMPING, **options):
        return fit(self.loss, self.params, self.data, method=method, damping=damping, **options)

    def dense(self, kind="ggn"):
        if kind == "ggn":
            return dense_ggn(
                self.model, lambda o, x, y: F.cross_entropy(o, y), self.params, self.data, self.penalty
            )
        return (dense_hessian if kind == "hessian" else dense_fisher)(self.loss, self.params, self.data)

    def inverse(self, matrix, damping=DAMPING):
        return torch.linalg.inv(matrix + damping * torch.eye(len(matrix)))

    def margin_rows(self):
        """TRAK's: the gradient of the margin, times the root of p (1 - p)."""

        def margin(params, x, y):
            return self.model(params, x).softmax(1)[0, y[0]].logit()

        p = self.model(self.params, self.data[0]).softmax(1)[range(self.size), self.data[1]]
        return gradients(margin, self.params, self.data) * (p * (1 - p)).sqrt()[:, None]

    def assert_scores(self, found, inverse, tolerance=1e-9):
        assert_close(found.scores(self.queries), self.q @ inverse @ self.g.T / self.size, tolerance)
        assert_close(found.self_influence(), (self.g @ inverse * self.g).sum(1) / self.size, tolerance)
        # By entries, which takes the preconditioned gradients themselves.
        first = flat({name: torch.zeros_like(t) for name, t in self.params.items()})
        unflat(first, self.params)["w1"][:2] = 1
        parts = found.scores_by(self.queries, {"rows": {"w1": slice(2)}, "leaf": "w2"})
        assert_close(parts["rows"], self.q @ inverse * first @ self.g.T / self.size, tolerance * 10)
        assert_close(
            parts["leaf"], (self.q @ inverse)[:, -12:] @ self.g[:, -12:].T / self.size, tolerance * 10
        )


@pytest.fixture
def task(float64):
    return Task()


@pytest.mark.parametrize("method", ["exact", "cg", "arnoldi"])
@pytest.mark.parametrize("kind", ["ggn", "hessian", "empirical_fisher"])
def test_solving_methods_match_the_closed_form(task, method, kind):
    damping = 3.0 if kind == "hessian" or method == "cg" else DAMPING
    found = task.fit(method, damping, curvature=kind, batch_size=7 if kind == "ggn" else None)
    task.assert_scores(found, task.inverse(task.dense(kind), damping), 1e-7)


def test_lissa_matches_the_closed_form(task):
    found = task.fit("lissa", 2.0, batch_size=7, tolerance=1e-5)
    assert_close(found.scores(task.queries), task.q @ task.inverse(task.dense(), 2.0) @ task.g.T / 13, 1e-4)
    assert "residual" in repr(found)


@pytest.mark.parametrize(("size", "space"), [(6, "kernel"), (13, "parameter space")])
def test_exact_takes_the_smaller_matrix(size, space):
    task = Task(size)
    found = task.fit("exact", batch_size=4)
    assert space in repr(found)
    task.assert_scores(found, task.inverse(task.dense()))


def test_the_kernel_does_not_cancel_in_float32():
    x, y = torch.randn(8, 50, dtype=torch.float32), torch.randn(8, dtype=torch.float32)

    def scores(dtype):
        data = x.to(dtype), y.to(dtype)
        found = fit(
            lambda w, x, y: F.mse_loss(x @ w, y),
            torch.zeros(50, dtype=dtype),
            data,
            method="exact",
            damping=1e-7,
        )
        return found.scores(data)

    assert_close(scores(torch.float32), scores(torch.float64), 1e-4)


@pytest.mark.parametrize("kind", ["ggn", "hessian"])
def test_arnoldi_is_exact_once_it_has_all_that_decay_and_damping_do_not_explain(kind):
    params, data = {"w": torch.randn(30), "b": torch.randn(3)}, (torch.randn(4, 30), torch.randn(4))

    def loss(p, x, y):
        return F.mse_loss(x @ p["w"] + p["b"].sum(), y) + 0.1 * p["w"].square().sum()

    exact, short = (
        fit(loss, params, data, curvature=kind, damping=1e-3, **settings).scores(data)
        for settings in ({"method": "exact"}, {"method": "arnoldi", "rank": 4})
    )
    assert_close(short, exact, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_ekfac_with_fewer_examples_than_outputs_does_not_depend_on_rounding(dtype, tolerance):
    x, y = torch.randn(12, 5, dtype=dtype), torch.randint(40, (12,))
    w = torch.randn(40, 5, dtype=dtype) / 4
    first, second = (
        fit(lambda w, x, y: F.cross_entropy(x @ w.T, y), w, (x, y), method="ekfac", batch_size=size).scores(
            (x, y)
        )
        for size in (5, 12)
    )
    assert_close(first, second, tolerance)


@pytest.mark.parametrize("method", ["trak", "ekfac"])
def test_weight_decay_spelled_as_a_standard_loss_is_a_penalty(task, method):
    def loss(p, x, y):
        decay = sum(F.mse_loss(p[n], torch.zeros_like(p[n]), reduction="sum") for n in ("w1", "w2"))
        return task.measure(p, x, y) + 0.05 * decay

    found = fit(loss, task.params, task.data, method=method, damping=DAMPING)
    assert_close(found.scores(task.queries), task.fit(method).scores(task.queries))


def test_the_defaults_take_a_penalty_that_is_not_convex(task):
    def loss(p, x, y):
        return task.measure(p, x, y) + (p["w2"] @ p["w2"].T - 50 * torch.eye(3)).square().sum()

    assert fit(loss, task.params, task.data).scores(task.queries).isfinite().all()


@pytest.mark.parametrize("size", [3, 13])  # the queries are turned back, or the examples turned
def test_ekfac_inverts_its_blocks(size):
    task = Task(size)
    blocks = fgrad.curvature.ggn(task.loss, task.params, task.data).ekfac().dense()
    task.assert_scores(task.fit("ekfac"), task.inverse(blocks))


def test_ekfac_at_a_low_rank_stays_within_its_tolerance():
    x, y = torch.randn(900, 120) * torch.logspace(-2, 0, 120), torch.randint(80, (900,))

    def fit_with(**options):
        def loss(w, x, y):
            return F.cross_entropy(x @ w, y) + 1e-3 * w.square().sum()

        return fit(loss, x[:120, :80], (x, y), method="ekfac", damping=0.01, **options)

    exact, short, queries = fit_with(), fit_with(tolerance=0.03), (x[:5], y[:5])
    lengths = exact.self_influence().sqrt()
    errors = (short.scores(queries) - exact.scores(queries)).abs() / lengths[:5, None] / lengths
    assert 1e-6 < errors.max() < 0.03
    assert_close(short.scores(queries, reduction="sum")[0], short.scores(queries).sum(0))
    assert_close(short.scores(queries).diagonal(), short.self_influence()[:5])


def test_trak_is_the_kernel_of_margin_gradients(task):
    rows = task.margin_rows()
    task.assert_scores(task.fit("trak", batch_size=5), task.inverse(rows.T @ rows / 13 + task.decay.diag()))


def test_projected_trak(task):
    units = fgrad.vmap(lambda row: unflat(row, task.params))(torch.eye(28))
    sketch = of_dense(units).project(9, fgrad.random.key(4)) * (task.decay + DAMPING).rsqrt()[:, None]
    rows = task.margin_rows() @ sketch
    task.assert_scores(
        task.fit("trak", dim=9, seed=4), sketch @ task.inverse(rows.T @ rows / 13, 1) @ sketch.T
    )


@pytest.mark.parametrize("kind", ["ggn", "empirical_fisher"])
def test_datainf_is_the_mean_of_inverses_in_each_leaf(task, kind):
    rows, shifts = (task.margin_rows(), task.decay) if kind == "ggn" else (task.g, 0 * task.decay)
    blocks = [
        sum(task.inverse(row.outer(row) + shift.diag()) for row in part) / 13
        for part, shift in zip(rows.split([4, 12, 12], 1), shifts.split([4, 12, 12]), strict=True)
    ]
    task.assert_scores(task.fit("datainf", curvature=kind, batch_size=5), torch.block_diag(*blocks))


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"cg", "lissa"}))
def test_results_do_not_depend_on_the_batch_size(task, method, monkeypatch):
    whole = task.fit(method, "auto").scores(task.queries)
    monkeypatch.setattr("fgrad.influence.queries.QUERY_BYTES", 1500)
    assert_close(task.fit(method, "auto", batch_size=3).scores(task.queries), whole, 1e-6)


@pytest.mark.parametrize("model", ["ridge", "logistic"])
@pytest.mark.parametrize("method", ["cg", "auto"])  # which is "exact" here
def test_scores_predict_leave_one_out_retraining(model, method):
    x = torch.randn(205, 4)
    y = x.sum(1) + torch.randn(205) if model == "ridge" else (x[:, 0] + torch.randn(205) > 0).double()
    standard = F.mse_loss if model == "ridge" else F.binary_cross_entropy_with_logits

    def measure(w, x, y):
        return standard(x @ w, y)

    def loss(w, x, y):
        return measure(w, x, y) + 0.1 * w.square().sum()

    def trained(kept):
        w, data = torch.zeros(4), (x[:200][kept], y[:200][kept])
        for _ in range(1 if model == "ridge" else 5):
            p = (data[0] @ w).sigmoid()
            slope, bend = (2 * (data[0] @ w - data[1]), 2) if model == "ridge" else (p - data[1], p * (1 - p))
            hessian = data[0].T * bend @ data[0] / len(p) + 0.2 * torch.eye(4)
            w = w - torch.linalg.solve(hessian, data[0].T @ slope / len(p) + 0.2 * w)
        return w

    def measured(w):
        return standard(x[200:] @ w, y[200:], reduction="none")

    w = trained(torch.ones(200, dtype=torch.bool))
    actual = torch.stack(
        [measured(trained(torch.arange(200) != n)) - measured(w) for n in range(200)], 1
    ).flatten()
    predicted = fit(loss, w, (x[:200], y[:200]), method=method).scores((x[200:], y[200:]), measure).flatten()
    assert torch.corrcoef(torch.stack([predicted, actual]))[0, 1] > 0.99
    assert 0.95 < predicted @ actual / (predicted @ predicted) < 1.05


def test_the_defaults_follow_the_sizes_and_show_in_the_repr():
    def chosen(size, width, outputs):
        x, y = torch.randn(size, width), torch.randint(outputs, (size,))
        found = fit(lambda w, x, y: F.cross_entropy(x @ w, y), torch.zeros(width, outputs), (x, y))
        assert f'method="{found.method}", curvature="ggn", damping={found.damping:.3g}' in repr(found)
        return found.method

    assert [chosen(50, 5, 3), chosen(5, 2000, 3), chosen(500, 500, 10), chosen(40, 30, 200)] == [
        "exact",
        "exact",
        "trak",
        "ekfac",
    ]


def test_automatic_damping_makes_an_indefinite_hessian_positive(task):
    lowest = torch.linalg.eigvalsh(task.dense("hessian"))[0]
    assert 0 < -lowest < task.fit("auto", "auto", curvature="hessian").damping
    with pytest.raises(ValueError, match="not positive definite"):
        task.fit("exact", -0.5 * lowest, curvature="hessian")


@pytest.mark.parametrize("method", ["exact", "ekfac", "trak", "datainf"])
def test_a_singular_matrix_without_damping_is_refused(task, method):
    with pytest.raises(ValueError, match="not positive definite"):
        fit(task.measure, task.params, task.data, method=method, damping=0)


def test_a_solver_that_stops_short_says_so(task):
    with pytest.warns(fgrad.FgradWarning, match="cg did not converge"):
        task.fit("cg", iterations=1).scores(task.queries)


def test_a_method_too_large_is_refused_before_its_work_and_names_one_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 10**8)
    data = torch.randn(3000, 100), torch.randint(100, (3000,))
    with pytest.raises(MemoryError, match=r'method="exact" needs 2\.0 GB.*method="ekfac" fits'):
        fit(lambda w, x, y: F.cross_entropy(x @ w, y), torch.zeros(100, 100), data, method="exact")


@pytest.mark.parametrize("method", ["auto", "ekfac", "cg"])
def test_a_non_finite_example_is_named_by_the_fit(task, method):
    task.data[0][8, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="training example 8 "):
        task.fit(method, batch_size=5)


def test_autocast_reaches_the_loss_but_not_the_algebra():
    x, y = torch.randn(40, 6, dtype=torch.float32), torch.randint(3, (40,))
    seen = set()

    def loss(w, x, y):
        seen.add((logits := x @ w).dtype)
        return F.cross_entropy(logits, y)

    with torch.autocast("cpu"):
        scores = fit(loss, x[:6, :3], (x, y), damping=0.1).scores((x, y))
    assert (seen, scores.dtype) == ({torch.bfloat16}, torch.float32)
    assert_close(scores, fit(loss, x[:6, :3], (x, y), damping=0.1).scores((x, y)), 0.05)


def test_ensembles_and_tracin(task):
    other = fgrad.tree.scale(task.params, 0.5)
    half = tuple(part[:6] for part in task.data)
    members = [task.fit("trak"), fit(task.loss, other, half, method="ekfac", batch_size=2).on(task.data)]
    joined = ensemble(members, [2.0, -1.0])
    assert_close(
        joined.scores(task.queries), 2 * members[0].scores(task.queries) - members[1].scores(task.queries)
    )
    assert_close(joined.self_influence(), 2 * members[0].self_influence() - members[1].self_influence())
    assert_close(sum(joined.scores_by(task.queries).values()), joined.scores(task.queries))
    with pytest.raises(ValueError, match=r"Member 1 .* other data"):
        ensemble([members[0], fit(task.loss, other, half, method="dot")])

    later = gradients(task.loss, other, task.queries) @ gradients(task.loss, other, task.data).T
    found = tracin(task.loss, [task.params, other], task.data, [0.1, 0.01])
    assert_close(found.scores(task.queries), 0.1 * task.q @ task.g.T + 0.01 * later)


def test_bad_settings(task):
    for error, message, settings in [
        (ValueError, 'Did you mean "hessian"', {"method": "exact", "curvature": "hesian"}),
        (ValueError, "damping", {"method": "exact", "damping": -1}),
        (TypeError, 'It belongs to "trak"', {"method": "auto", "dim": 3}),
        (TypeError, 'Did you mean "batch_size"', {"method": "cg", "batchsize": 3}),
        (ValueError, "needs a sum of squares", {"method": "ekfac", "curvature": "hessian"}),
        (ValueError, "rank must be a positive", {"method": "arnoldi", "rank": 0}),
    ]:
        with pytest.raises(error, match=message):
            task.fit(**settings)
    with pytest.raises(ValueError, match="another penalty"):
        fit(lambda p, x, y: task.measure(p, x, y) + p["w1"].norm(), task.params, task.data, method="trak")
