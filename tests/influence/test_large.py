"""What EK-FAC does for large models, on small ones with lowered thresholds."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import fgrad
from fgrad._dataset.subset import sampled
from fgrad.curvature import basis, blocks
from fgrad.curvature.reflections import Reflections, of_sketch, probes
from fgrad.influence import fit
from fgrad.influence.methods import blockwise, refined
from tests.dense_curvature import dense_ggn, gradients, whole_ggn
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")
WORDS = 40


def logits(p, ids, *_):
    hidden = F.embedding(ids, p["table"]) + F.embedding(ids.flip(1), p["other"])
    hidden = (hidden + F.linear(F.linear(hidden, p["down"]), p["up"], p["bias"])).tanh()
    return F.linear(hidden, p["table"]).flatten(0, 1)


def head(output, ids, labels):
    return F.cross_entropy(output, labels.flatten())


def loss(p, *batch):
    return head(logits(p, *batch), *batch)


def problem(size, width=12):
    shapes = {"table": (WORDS, width), "other": (WORDS, width), "down": (1, width), "up": (width, 1)}
    params = {name: torch.randn(shape) / 2 for name, shape in (shapes | {"bias": (width,)}).items()}
    ids, labels = torch.randint(WORDS, (2, size, 4))
    labels[::3, 0] = -100
    return params, (ids, labels)


def first(data, count):
    return tuple(part[:count] for part in data)


class _Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return zip(*self.data, strict=True)


@pytest.fixture
def lean(monkeypatch):
    monkeypatch.setattr(basis, "_MAX_ENTRIES", 0)
    monkeypatch.setattr(basis, "_DIRECTIONS_EACH", 3)
    monkeypatch.setattr(blocks, "_LEAST_EXAMPLES", 8)
    monkeypatch.setattr(blocks, "_POSITIONS_EACH", 1)


def test_reflections_lead_with_the_eigenvectors_of_a_sketch():
    vectors = torch.linalg.qr(torch.randn(30, 5))[0]
    moment = vectors * torch.tensor([9.0, 7.0, 5.0, 0.1, 0.05]) @ vectors.T
    side = of_sketch(moment @ probes(30, 3, moment.dtype, moment.device))
    matrix = torch.eye(30) @ side
    assert_close(matrix @ side.T, torch.eye(30))
    assert_close((matrix[:, :3].T @ vectors[:, :3]).abs(), torch.eye(3), 1e-8)
    assert_close(torch.eye(30) @ Reflections(side.vectors), matrix)
    assert of_sketch(torch.zeros(30, 6)) is None


@pytest.mark.usefixtures("lean")
def test_lean_bases_have_the_exact_diagonal_of_all_the_data():
    params, data = problem(50)
    data[1][::3, 0] = 1
    found = fgrad.curvature.empirical_fisher(loss, params, data).ekfac()
    assert "3 of 12" in repr(found)
    rotated = found._matrix.enter(gradients(loss, params, data))
    assert_close(found._matrix.values, rotated.square().mean(0), 1e-8)


@pytest.mark.usefixtures("lean")
def test_lean_bases_do_not_depend_on_the_batch_size_and_are_stored(tmp_path):
    params, data = problem(50)
    fits = [fit(loss, params, data, method="ekfac", batch_size=size) for size in (7, 50)]
    fits[0].save(tmp_path / "fit")
    want = fits[0].scores(first(data, 3))
    assert_close(fits[1].scores(first(data, 3)), want, 1e-7)
    assert_close(fgrad.influence.load(tmp_path / "fit", loss, params, data).scores(first(data, 3)), want)


@pytest.mark.usefixtures("lean")
def test_lean_bases_of_a_convolution_follow_the_order_of_its_weight():
    direction = torch.randn(3, 2, 2)
    images = torch.randn(20, 1, 1, 1) * direction

    def through(w, x):
        return F.conv2d(x, w).tanh().sum()

    w = torch.randn(2, 3, 2, 2)
    side = fgrad.curvature.empirical_fisher(through, w, images).ekfac()._matrix.bases[0].right
    assert_close((direction.flatten() @ side)[0].abs(), direction.norm(), 1e-8)


def test_the_bases_of_adapters_are_at_most_16_times_their_size():
    specs = [basis.TensorSpec(s, torch.float32, "cpu") for s in [(8, 768), (3072, 8), (14336, 16), (768,)]]
    for spec, ranks in zip(specs, basis.lean_ranks(specs), strict=True):
        entries = sum(n * rank for n, rank in zip(basis.sides_of(spec), ranks, strict=True))
        assert 15 * spec.count < entries < 16.1 * spec.count


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_queries_that_stay_in_factors_give_the_same_scores(monkeypatch, decay):
    def decayed(p, *batch):
        return loss(p, *batch) + decay * p["table"].square().sum()

    params, data = problem(9, 64)
    fitted = fit(decayed, params, data, method="ekfac")
    groups = {"table": "table", "row": {"other": slice(20)}}
    want = fitted.scores(first(data, 3)), fitted.scores_by(first(data, 3), groups)
    monkeypatch.setattr(blockwise, "_LARGE", 0)
    monkeypatch.setattr(blockwise, "_MAX_BUILT", 0)
    monkeypatch.setattr(
        fgrad._factors.bands, "pieces", lambda n, *_: [slice(0, n // 3 + 1), slice(n // 3 + 1, n)]
    )
    [asked] = fitted._queries(first(data, 3), None, None)
    assert any(leaf.inverse is not None for leaf in asked.probes[0]._leaves)
    assert_close(fitted.scores(first(data, 3)), want[0])
    for name, part in fitted.scores_by(first(data, 3), groups).items():
        assert_close(part, want[1][name])


def test_the_damping_ignores_rows_and_tensors_that_nothing_uses():
    params, data = problem(20)
    more = params | {"other": F.pad(params["other"], (0, 0, 0, 3000))}
    small, large = (fit(loss, each, data, method="ekfac").damping for each in (params, more))
    assert large == pytest.approx(small)


def test_the_step_up_inverts_a_mixture_of_the_sample_and_ekfac(monkeypatch):
    monkeypatch.setattr(refined, "_WORTH", 6)
    params, data = problem(12, 2)
    data[1][::3, 0] = 1
    fitted = fit(loss, params, data, method="ekfac_cg", damping=0.05, sample_size=4, iterations=60)
    method = fitted.members[0].method
    chosen = sampled(method.training, range(4)).data.sampling.order
    sample = dense_ggn(logits, head, params, tuple(part[chosen] for part in data))
    share = 6 / (6 + 4)
    matrix = (1 - share) * sample + share * method.blocks.dense() + 0.05 * torch.eye(len(sample))
    g = gradients(loss, params, data)
    assert_close(fitted.scores(first(data, 2)), g[:2] @ matrix.inverse() @ g.T / 12, 1e-6)


def test_auto_steps_up_for_few_queries_also_once_stored(monkeypatch, tmp_path):
    monkeypatch.setattr(fgrad.influence.defaults, "_MAX_SIDE", 10)
    params, data = problem(10, 4)
    auto, plain, stepped = (fit(loss, params, data, method=m) for m in ("auto", "ekfac", "ekfac_cg"))
    assert "at most 8" in repr(auto)
    few, want = first(data, 8), stepped.scores(first(data, 8))
    assert not torch.allclose(want, plain.scores(few), rtol=0.01)
    assert_close(auto.scores(few), want)
    assert_close(auto.scores(data), plain.scores(data))
    assert_close(auto.scores(data, reduction="sum"), stepped.scores(data, reduction="sum"))
    auto.save(tmp_path / "fit")
    assert_close(
        fgrad.influence.load(tmp_path / "fit", loss, params, data, batch_size=3).scores(few), want, 1e-6
    )
    streamed = fgrad.influence.load(tmp_path / "fit", loss, params, DataLoader(_Stream(data), 4))
    assert_close(streamed.scores(few), plain.scores(few), 1e-6)


def test_a_run_that_stopped_early_keeps_a_large_damping_and_does_not_step_up(monkeypatch):
    monkeypatch.setattr(fgrad.influence.defaults, "_MAX_SIDE", 10)
    monkeypatch.setattr(blockwise, "_TIMES_THE_MEAN", 1e-3)
    params, (ids, labels) = problem(30, 4)
    unlearnt = ids[:1].expand_as(ids), labels[1:2].expand_as(labels)
    for data, is_early in (((ids, labels), False), (unlearnt, True)):
        fitted = fit(loss, params, data, batch_size=7)
        assert ("steps up" in repr(fitted)) != is_early
        assert (fitted.damping == pytest.approx(0.003 * fitted.members[0].method.largest())) == is_early


def test_the_step_up_gives_zero_for_a_query_without_a_gradient():
    params, data = problem(6, 2)
    scores = fit(loss, params, data, method="ekfac_cg").scores(
        (data[0][:2], torch.tensor([0.0, 1.0])), lambda p, ids, w: w.sum() * logits(p, ids).sum()
    )
    assert scores.isfinite().all()
    assert scores.any(1).tolist() == [False, True]


def test_the_step_up_refuses_to_sample_a_stream():
    params, data = problem(6, 2)
    with pytest.raises(ValueError, match="sample_size=6"):
        fit(loss, params, DataLoader(_Stream(data), 2), method="ekfac_cg", sample_size=3)


def test_samples_keep_weights_and_indices_and_read_lengths_that_do_not_mix():
    rows = [torch.full((1 + n // 4,), float(n)) for n in range(12)]
    by_length = DataLoader(rows, batch_size=4)
    chances = torch.arange(12.0)
    weighted = DataLoader([row[:1] for row in rows], 5, sampler=WeightedRandomSampler(chances, 12))
    for loader in (by_length, weighted):
        training = fit(lambda w, x: w * x.mean(), torch.ones(()), loader, method="dot").members[0].scored
        parts = [sampled(training, draws) for draws in (range(5), range(5, 99))]
        found = torch.cat([batch.dense()[:, 0] for part in parts for batch in part.gradients()])
        indices = torch.cat([part.data.sampling.order for part in parts])
        assert sorted(indices.tolist()) == list(range(int(loader is weighted), 12))
        assert_close(found, indices * (1.0 if loader is by_length else indices / 6))


class _WithLoss(torch.nn.Module):
    """Returns its loss, as Hugging Face's models do. A rare token brings a further term."""

    def __init__(self, params, change):
        super().__init__()
        self.p, self.change = torch.nn.ParameterDict(params), change

    def forward(self, ids, labels):
        value = head(logits(self.p, ids), ids, labels)
        if self.change == "rare term" and (is_rare := ids[:, 0] == WORDS - 1).any():
            value += (self.p["bias"].square().sum() * is_rare).mean()
        return value


@pytest.mark.parametrize("change", [None, "rare term"])
def test_a_loss_that_is_one_cross_entropy_is_spared_passes_but_no_rare_term(change):
    params, data = problem(60, 2)
    data[0].clamp_(max=WORDS - 2)[37, 0] = WORDS - 1
    data[1][:, 1][torch.arange(60) != 41] = -100  # one example is the widest
    data[1][41] = 1
    apply, named, _ = fgrad.nn.make_functional(_WithLoss(params, change))
    fitted = fit(apply, named, data, method="dot", batch_size=8)
    assert fitted.members[0].scored.objective.is_one_call == (change is None)
    if change is None:
        matrix = fgrad.curvature.ggn(apply, named, data, batch_size=8)
        assert (matrix._matrix.least_width, matrix._matrix.width) == (3 * WORDS, 4 * WORDS)
        assert_close(matrix.dense(), whole_ggn(logits, head, params, data), 1e-8)


def test_a_loss_without_a_penalty_takes_no_product_to_look_for_one():
    params, data = problem(4, 2)
    assert not fgrad.curvature.ggn(lambda *args: 2 * loss(*args), params, data)._matrix._outputs.has_penalty


def test_one_cross_entropy_under_a_weighted_sampler_has_the_scores_of_any_other_loss():
    params, data = problem(6, 2)
    loader = DataLoader(list(zip(*data, strict=True)), 4, sampler=WeightedRandomSampler(range(1, 7), 6))
    one, other = (
        fit(each, params, loader, method="ekfac").scores(data)
        for each in (loss, lambda *args: 1 * loss(*args))
    )
    assert other.any()
    assert_close(one, other)
