"""Operations without a second derivative, against differences of real training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

import fgrad
from fgrad._core.plan import UNFUSED
from fgrad.influence.twice import twice_differentiable
from fgrad.transforms.reverse import record

pytestmark = pytest.mark.usefixtures("float64")
BATCHES = [[0, 1, 2], [3, 4, 0], [2, 4, 1]]


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale, (x * scale).cos())
        return (x * scale).sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, scale, slope = ctx.saved_tensors
        return g * slope * scale, (g * slope * x).sum()


class InNumpy(torch.autograd.Function):
    """With a kink, a number among its arguments, and an output that is not used."""

    @staticmethod
    def forward(ctx, power, x, scale):
        ctx.power, ctx.x, ctx.scale = power, x.detach().numpy(), scale.item()
        return torch.tensor(np.sin(ctx.x * ctx.scale) + np.abs(ctx.x) ** power), x * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, g, other):
        g, x = g.numpy(), ctx.x
        slope = g * np.cos(x * ctx.scale)
        by_x = slope * ctx.scale + g * ctx.power * np.abs(x) ** (ctx.power - 1) * np.sign(x)
        return None, torch.tensor(by_x) + 2 * other, torch.tensor((slope * x).sum())


BOUND_EARLY = InNumpy.apply


def bags(flat=False, weighted=False, **options):
    def run(w, ids):
        weights = {"per_sample_weights": w[ids, 0]} if weighted else {}
        if not flat:
            return F.embedding_bag(ids, w, **weights, **options)
        ends = [ids.numel()] * options.get("include_last_offset", 0)
        offsets = torch.tensor([4 * row + start for row in range(len(ids)) for start in (0, 3, 3)] + ends)
        weights = {name: tensor.flatten() for name, tensor in weights.items()}
        return F.embedding_bag(ids.flatten(), w, offsets, **weights, **options)

    return run


def ctc(reduction):
    def run(w, ids):
        scores, steps = w[ids].log_softmax(2).transpose(0, 1), 3 + ids[:, 0] % 2
        lengths = torch.full_like(steps, 2)
        losses = F.ctc_loss(scores, 1 + ids[:, :2] % 2, steps, lengths, reduction=reduction)
        return losses / 4 if reduction == "none" else (losses,)

    return run


OPERATIONS = {
    "bags by mean": bags(padding_idx=2),
    "bags by max": bags(True, mode="max", padding_idx=-1),
    "bags with weights": bags(True, True, mode="sum", include_last_offset=True),
    "sparse bags": bags(True, sparse=True),
    "sparse table": lambda w, ids: F.embedding(ids, w, sparse=True),
    "ctc": ctc("none"),
    "mean ctc": ctc("mean"),
    "margin": lambda w, ids: F.multi_margin_loss(w[ids[:, 0]], ids[:, 1] % 3, p=2, reduction="none"),
    "labels": lambda w, ids: F.multilabel_margin_loss(w[ids[:, 0]], ids[:, 1:] % 4 - 1, reduction="none"),
    "segments": lambda w, ids: torch.segment_reduce(
        w[ids].transpose(0, 1), "prod", lengths=torch.tensor([1, 3])
    ),
    "grid": lambda w, ids: F.grid_sample(w[ids][:, None], w[ids][:, None, :, :2] / 3, align_corners=True),
    "once": lambda w, ids: Once.apply(w[ids], w[0, 0]),
    "numpy": lambda w, ids: InNumpy.apply(1, w[ids], w[0, 0])[0],
    "bound early": lambda w, ids: BOUND_EARLY(2, w[ids], w[0, 0])[0],
}


def loss_of(operation):
    def loss(w, ids):
        output = operation(w, ids)
        return output[0] if isinstance(output, tuple) else (output + 0.5).sin().mean()

    return loss


def gradient(loss, w, ids):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(loss(w, ids), w)[0].to_dense()


def hessian_product(loss, w, ids, v):
    w = w.clone().requires_grad_()

    def finish(scope, _, value):
        return scope.gradients(value, [w])[0]

    found = record(lambda _: (twice_differentiable(lambda: loss(w, ids)), None), [], [], finish, UNFUSED)[2]
    torch.testing.assert_close(found, gradient(loss, w, ids))
    return torch.autograd.grad(found, w, v)[0]


@pytest.fixture
def problem():
    return torch.randn(6, 3), torch.randint(6, (5, 4))


@pytest.mark.filterwarnings("ignore:.* ran the plain loop.*to use an autograd.Function")  # bound early
@pytest.mark.parametrize("name", OPERATIONS)
def test_unrolled_matches_retraining(problem, name):
    (start, data), loss, shift = problem, loss_of(OPERATIONS[name]), 1e-5 * torch.randn(5)

    def retrained(weights):
        w = start
        for batch in BATCHES:
            w = w - 0.5 * sum(weights[i] * gradient(loss, w, data[[i]]) for i in batch) / weights[batch].sum()
        return torch.stack([loss(w, data[[i]]) for i in range(2)])

    scores = fgrad.influence.unrolled(loss, start, data, fgrad.optim.sgd(0.5), batches=BATCHES).scores(
        data[:2]
    )
    real = (retrained(1 - shift) - retrained(1 + shift)) / 2
    torch.testing.assert_close(scores @ shift, real, rtol=1e-5, atol=1e-14)


@pytest.mark.parametrize("name", OPERATIONS)
def test_hessian_products_of_plain_leaves(problem, name):
    (w, ids), loss, v = problem, loss_of(OPERATIONS[name]), torch.randn(6, 3)
    real = (gradient(loss, w + 1e-6 * v, ids) - gradient(loss, w - 1e-6 * v, ids)) / 2e-6
    before = torch.get_rng_state()
    torch.testing.assert_close(hessian_product(loss, w, ids, v), real, rtol=1e-5, atol=1e-8)
    for size in (1e-12, 1.0, 1e12):
        found = hessian_product(loss, w.float(), ids, size * v.float())
        assert (found / size - real).norm() < 1e-3 * real.norm()
    assert not hessian_product(loss, w, ids, 0 * v).any()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_kink_within_the_step_adds_no_curvature():
    def loss(w, _):
        return InNumpy.apply(1, w, torch.tensor(0.0))[0].sum()

    assert not hessian_product(loss, torch.tensor([1e-9, -1e-9, 1.0]), None, torch.ones(3)).any()


@pytest.mark.parametrize(
    ("forward", "message"),
    [(torch.round, "not the slope"), (lambda x: x + torch.rand_like(x), "draws random numbers")],
)
def test_what_differences_cannot_follow_is_an_error(forward, message):
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return torch.tensor(g.detach().numpy())

    def loss(w, _):
        torch.manual_seed(0)
        return Through.apply(w).square().sum()

    with pytest.raises(RuntimeError, match=f"Through has no derivative.*{message}"):
        hessian_product(loss, torch.tensor([1.2, 2.3]), None, torch.ones(2))


def test_bags_scaled_by_frequency_are_refused(problem):
    with pytest.raises(ValueError, match="scale_grad_by_freq"):
        hessian_product(loss_of(bags(scale_grad_by_freq=True)), *problem, torch.ones(6, 3))


class Tagger(torch.nn.Module):
    def __init__(self, interacts):
        super().__init__()
        self.bag, self.head = torch.nn.EmbeddingBag(6, 4, mode="sum", sparse=True), torch.nn.Linear(4, 12)
        self.norm = torch.nn.BatchNorm1d(4, track_running_stats=False) if interacts else torch.nn.Tanh()

    def forward(self, ids, shares):
        hidden = self.head(self.norm(self.bag(ids, per_sample_weights=shares)))
        return Once.apply(hidden, self.head.bias[0] + 1).view(-1, 4, 3)


def tagging(interacts, by_contrast=False):
    apply, params, _ = fgrad.nn.make_functional(Tagger(interacts))

    def loss(params, ids, shares):
        scores = apply(params, ids, shares)
        if by_contrast:
            return F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(ids)))
        lengths = [4] * len(ids), [2] * len(ids)
        return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), 1 + ids[:, :2] % 2, *lengths)

    return loss, params, (torch.randint(6, (12, 3)), torch.rand(12, 3))


@pytest.mark.parametrize(("interacts", "by_contrast"), [(False, False), (True, False), (False, True)])
def test_a_model_predicts_real_removals(interacts, by_contrast):
    loss, params, data = tagging(interacts, by_contrast)

    def run(without):
        batches = [[i for i in range(12) if i != without]] * 2
        return fgrad.influence.unrolled(loss, params, data, fgrad.optim.sgd(0.01), batches=batches)

    def measure(params, ids, shares):
        return (params["bag.weight"][ids].sum(1) @ params["head.weight"].T).sum()

    whole, queries = run(None), tuple(tensor[:2] for tensor in data)
    real = torch.stack([measure(run(i).params, *queries) for i in range(3)]) - measure(whole.params, *queries)
    assert (whole.scores(queries, measure).sum(0)[:3] - real).norm() < 0.15 * real.norm()
