"""Four jobs that users of other tools reported as failing, each on the unmodified model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from benchmarks import workloads
from tests import truth

pytestmark = pytest.mark.usefixtures("float64")


def regress(forward, x, y):
    return F.mse_loss(forward(x), y)


# A. Influence on part of a recommender

FIELDS = ["movie", "user", "gender", "age", "occupation", "zip", "genre"]


class Prediction(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.full((1,), 0.3))

    def forward(self, output):
        output += self.bias
        return output


class WideDeep(nn.Module):
    """Has the habits of DeepCTR-Torch's: one float matrix as input, `+=`, a regulariser over a plain list."""

    def __init__(self, vocabulary=60, init_std=0.5):
        super().__init__()
        self.wide = nn.ModuleDict({field: nn.Embedding(vocabulary, 1) for field in FIELDS})
        self.tables = nn.ModuleDict({field: nn.Embedding(vocabulary, 4) for field in FIELDS})
        self.deep = nn.Sequential(nn.Linear(4 * len(FIELDS), 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
        self.deep_out = nn.Linear(8, 1, bias=False)
        self.out = Prediction()
        self.never_used = nn.Parameter(torch.ones(2))
        self.only_penalised = nn.Parameter(torch.full((1,), 0.555))
        for tensor in (*self.wide.parameters(), *self.tables.parameters(), *self.deep.parameters()):
            nn.init.normal_(tensor, std=init_std)
        self.regularised = [
            (list(self.tables.parameters()), 0.01),
            ([(name, p) for name, p in self.deep.named_parameters() if "weight" in name], 0.02),
            ([self.only_penalised], 0.1),
        ]

    def embed(self, tables, x):
        return [tables[field](x[:, i : i + 1].long()) for i, field in enumerate(FIELDS)]

    def forward(self, x):
        logit = torch.zeros([x.shape[0], 1]).to(x.device)
        logit += torch.cat(self.embed(self.wide, x), -1).sum(-1)
        logit += self.deep_out(self.deep(torch.cat(self.embed(self.tables, x), -1).flatten(1)))
        return self.out(logit)[:, 0]

    def penalty(self):
        total = torch.zeros((1,))
        for weights, strength in self.regularised:
            for entry in weights:
                weight = entry[1] if isinstance(entry, tuple) else entry
                try:
                    total += torch.sum(strength * torch.square(weight))
                except:  # noqa: E722  (meant for an old torch without `square`, but it swallows any error)
                    total += torch.sum(strength * weight * weight)
        return total[0]


def regularised(model, x, y):
    return F.mse_loss(model(x), y, reduction="sum") + model.penalty()


def ratings(size, vocabulary=60):
    return torch.randint(vocabulary, (size, len(FIELDS))).double(), torch.randn(size)


def recommender_loss(model, trainable):
    apply, params, frozen = fgrad.nn.make_functional(model, trainable)
    objective = apply.using(method=regularised)
    return lambda params, x, y: objective(fgrad.merge(params, frozen), x, y), params


CHOSEN = ["tables.movie.weight", "wide.user.weight", "deep.0.weight", "out.bias", "only_penalised"]


@pytest.mark.parametrize("trainable", [CHOSEN, "tables.user", ["wide", "tables", "deep", "deep_out", "out"]])
def test_a_chosen_tensors_of_the_recommender(trainable):
    model, batch = WideDeep(), ratings(9)
    loss, params = recommender_loss(model, trainable)
    each = truth.run(loss, params, batch)
    truth.assert_matches(each, *truth.model_loop(lambda: model, regularised, batch, list(params)))
    assert {route for name, route in each.routes.items() if name.endswith("weight")} == {"factored"}


def assert_influence_on_the_mean_gradient(
    model, model_loss, loss, params, data, queries, batch_size, share=None
):
    """`share` is what the training loss loses with an example, if that is not its whole loss."""
    rows, query_rows = (
        truth.flat(truth.model_loop(lambda: model, model_loss, batch, list(params))[1], 1)
        for batch in (data, queries)
    )
    expected, loader = rows @ query_rows.mean(0), DataLoader(TensorDataset(*data), batch_size)

    mean = fgrad.per_example_grad(loss)(params, *queries).mean()
    by_hand = [fgrad.per_example_grad(loss)(params, *batch).dot(mean) for batch in loader]
    truth.assert_close(torch.cat(by_hand), expected)
    fitted = fgrad.influence.fit(loss, params, loader, method="dot")
    if share:
        expected = truth.flat(
            truth.model_loop(lambda: model, share, data, list(params))[1], 1
        ) @ query_rows.mean(0)
    truth.assert_close(fitted.scores(queries).mean(0), expected)


def test_a_influence_over_a_whole_loader():
    model = WideDeep()
    loss, params = recommender_loss(model, CHOSEN)
    assert_influence_on_the_mean_gradient(
        model, regularised, loss, params, ratings(1050), ratings(6), 1000, regress
    )


def test_a_first_on_a_cnn():
    model, classify, data = workloads.cnn(7)
    queries, chosen = workloads.cnn(2)[2], ["conv1.weight", "fc2.weight"]
    assert set(truth.assert_model_matches(model, classify, data, chosen).routes.values()) == {"factored"}
    loss, params = truth.functional(model, classify, chosen)
    assert_influence_on_the_mean_gradient(model, classify, loss, params, data, queries, 3)


def test_a_parameters_read_through_a_plain_list_get_their_gradient():
    loss, params = recommender_loss(WideDeep(), "only_penalised")
    batch = ratings(3)
    truth.assert_close(fgrad.grad(loss)(params, *batch)["only_penalised"], torch.tensor([0.111]))
    truth.assert_close(truth.run(loss, params, batch).dense()["only_penalised"], torch.full((3, 1), 0.111))


def test_a_writing_to_an_argument_does_not_reach_the_caller():
    logit = torch.randn(4, 1)
    before = logit.clone()
    apply, params, _ = fgrad.nn.make_functional(Prediction())
    truth.assert_close(apply(params, logit), before + 0.3)
    truth.assert_model_matches(Prediction(), regress, (logit, torch.randn(4, 1)))
    assert torch.equal(logit, before)


def test_a_zeros_from_a_misspelt_name():
    with pytest.raises(fgrad.tree.SelectionError, match=r'Did you mean "tables\.movie\.weight"'):
        fgrad.nn.make_functional(WideDeep(), "tables.movei.weight")


def test_a_zeros_from_unused_tiny_and_sparse_gradients_are_told_apart():
    expected = {
        "never_used": "unused",
        "deep.0.weight": "tiny",
        "wide.user.weight": "sparse",
        "out.bias": "fine",
    }
    loss, params = truth.functional(WideDeep(1000, init_std=1e-4), regress, list(expected))
    batch = ratings(4, 1000)
    report = fgrad.check(loss, params, *batch)
    assert report.ok
    assert report.status == expected
    assert "0.1%" in repr(report)
    with pytest.warns(fgrad.FgradWarning, match='never reaches "never_used",'):
        fgrad.per_example_grad(loss)(params, *batch)


def test_a_zeros_from_a_loss_that_closes_over_the_original_parameters():
    model, batch = WideDeep(), ratings(4)
    loss, original = recommender_loss(model, CHOSEN)
    for mistake in (lambda _, x, y: loss(original, x, y), lambda _, x, y: regularised(model, x, y)):
        report = fgrad.check(mistake, original, *batch)
        assert not report.ok
        assert set(report.status.values()) == {"unused"}
        assert "original model" in repr(report)


# B. Layers with several inputs


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.content, self.gate = nn.Linear(3, 4), nn.Linear(2, 4)
        self.register_buffer("temperature", torch.rand(4) + 1)

    def forward(self, x, context, *, mask=None):
        gated = self.content(x) * torch.sigmoid(self.gate(context) / self.temperature)
        return gated if mask is None else gated * mask


def normalization():
    layer = nn.BatchNorm1d(3)
    layer(torch.randn(8, 3))
    return layer.eval()


def positional(layer, *inputs):
    return layer(*inputs)


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


# Name: (the layer, how to call it, its inputs, the example axis of each and of the output). B is 5.
LAYERS = {
    "two inputs": lambda: (nn.Bilinear(3, 2, 4), positional, randn((5, 3), (5, 2)), 0),
    "buffer": lambda: (Gated(), positional, randn((5, 6, 3), (5, 6, 2)), 0),
    "running statistics": lambda: (normalization(), positional, randn((5, 3, 2)), 0),
    "time-major": lambda: (Gated(), positional, randn((6, 5, 3), (6, 5, 2)), 1),
    "keywords, mixed axes, a shared mask": lambda: (
        Gated(),
        lambda layer, x, context, mask: layer(x, context=context, mask=mask),
        randn((6, 5, 3), (5, 2), (6, 1, 1)),
        (1, 0, None, 1),
    ),
    "time-major attention": lambda: (
        nn.MultiheadAttention(4, 2),
        lambda layer, q, k, v, padding: layer(q, k, v, key_padding_mask=padding)[0],
        [*randn((3, 5, 4), (6, 5, 4), (6, 5, 4)), torch.arange(6) > torch.arange(1, 6)[:, None]],
        (1, 1, 1, 0, 1),
    ),
    "cell with a tuple of states": lambda: (
        nn.LSTMCell(3, 2),
        lambda layer, x, state: layer(x, state)[0],
        [torch.randn(5, 3), tuple(randn((5, 2), (5, 2)))],
        0,
    ),
    "mean bag": lambda: (nn.EmbeddingBag(7, 3, padding_idx=0), positional, [torch.randint(7, (5, 4))], 0),
    "max bag": lambda: (nn.EmbeddingBag(7, 3, mode="max"), positional, [torch.randint(7, (5, 4))], 0),
    "weighted bag": lambda: (
        nn.EmbeddingBag(7, 3, mode="sum"),
        lambda layer, ids, weights: layer(ids, per_sample_weights=weights),
        [torch.randint(7, (5, 4)), torch.randn(5, 4)],
        0,
    ),
}


@pytest.mark.filterwarnings("ignore:.*batching rule for aten..bilinear")
@pytest.mark.parametrize("name", LAYERS)
def test_b_one_layer_from_its_inputs_and_output_gradients(name):
    layer, call, inputs, in_axes = LAYERS[name]()
    backprops = torch.randn_like(call(layer, *inputs))

    def loss(forward, *batch):
        return (call(forward, *batch[:-1]) * batch[-1]).sum()

    each = truth.assert_model_matches(layer, loss, (*inputs, backprops), in_axes=in_axes)
    assert "loop" not in each.routes.values()


# C. Per-example gradients of one submodule, for Fishr

DECAY = 0.95


def classifier():
    return nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 5), nn.ELU(), nn.Linear(5, 3)
    )


def domain(size):
    return torch.randn(size, 2, 4), torch.randint(3, (size,))


def fishr_penalty(variances, history):
    averages = DECAY * history.detach() + (1 - DECAY) * torch.stack(variances)
    corrected = averages / (1 - DECAY)
    return (corrected - corrected.mean(0)).square().mean(), averages


def fishr_by_loop(model, domains, history):
    def head_gradient(x, y):
        head = dict(model[-1].named_parameters())
        grads = torch.autograd.grad(
            F.cross_entropy(model(x[None]), y[None]), [*head.values()], create_graph=True
        )
        return truth.flat(dict(zip(head, grads, strict=True)))

    variances = [torch.stack(list(map(head_gradient, x, y))).var(0, correction=0) for x, y in domains]
    return fishr_penalty(variances, history)


def test_c_the_last_layer_alone():
    model = classifier()
    each = truth.assert_model_matches(model, workloads.classify, domain(6), model[-1])
    assert each.routes == {"5.weight": "factored", "5.bias": "factored"}


def test_c_frozen_layers_cost_nothing():
    model, tracked = classifier(), []
    model[3].register_forward_hook(lambda layer, inputs, output: tracked.append(output.requires_grad))
    truth.run(*truth.functional(model, workloads.classify, model[-1]), domain(6))
    assert set(tracked) == {False}


@pytest.mark.parametrize("by", ["fgrad.grad", "backward"])
def test_c_the_penalty_reaches_the_head_and_the_layers_before_it(by):
    model = classifier()
    apply, head, body = fgrad.nn.make_functional(model, model[-1])

    def penalty(state, domains, history):
        head_now, body_now = fgrad.partition(state, list(head))

        def loss(head, x, y):
            return F.cross_entropy(apply(fgrad.merge(head, body_now), x), y)

        variances = [truth.flat(fgrad.per_example_grad(loss)(head_now, *batch).var()) for batch in domains]
        return fishr_penalty(variances, history)

    state = fgrad.merge(head, body)
    history = expected_history = torch.zeros(3, fgrad.tree.size(head))
    for _ in range(2):
        domains = [domain(size) for size in (4, 6, 5)]
        if by == "backward":
            leaves = {name: tensor.clone().requires_grad_() for name, tensor in state.items()}
            value, history = penalty(leaves, domains, history)
            value.backward()
            grads = {name: tensor.grad for name, tensor in leaves.items()}
        else:
            (value, history), grads = fgrad.value_and_grad(penalty, has_aux=True)(state, domains, history)
        expected, expected_history = fishr_by_loop(model, domains, expected_history)
        truth.assert_close(value, expected)
        assert_each_is_the_gradient(grads, expected, model)


def assert_each_is_the_gradient(grads, value, model):
    params = [model.get_parameter(name) for name in grads]
    for name, expected in zip(grads, torch.autograd.grad(value, params), strict=True):
        assert expected.any(), name
        truth.assert_close(grads[name], expected)


# D. The decoder of an LSTM encoder-decoder


class Decoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.lstm, self.out = nn.LSTM(64, 8, batch_first=batch_first), nn.Linear(8, 1)

    def forward(self, code):
        return self.out(self.lstm(code)[0])


class Forecaster(nn.Module):
    def __init__(self, is_buggy):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(1, 8), nn.LeakyReLU())
        self.encoder, self.decoder = nn.LSTM(8, 64), Decoder(batch_first=is_buggy)

    def forward(self, x):
        _, (hidden, _) = self.encoder(self.embed(x))
        return self.decoder(hidden)


def series(size=4):
    return torch.randn(15, size, 1), torch.randn(1, size, 1)


both_versions = pytest.mark.parametrize("is_buggy", [False, True])


@both_versions
def test_d_the_decoder(is_buggy):
    each = truth.assert_model_matches(Forecaster(is_buggy), regress, series(), "decoder", in_axes=1)
    assert "loop" not in each.routes.values()


@both_versions
@pytest.mark.parametrize("form", ["dense", "norm"])
def test_d_a_graph_through_the_gradients(is_buggy, form):
    model, batch = Forecaster(is_buggy), series()
    apply, params, frozen = fgrad.nn.make_functional(model, "decoder")
    state = fgrad.tree.map(torch.Tensor.requires_grad_, fgrad.merge(params, frozen))

    def loss(params, x, y):
        return F.mse_loss(apply(fgrad.merge(params, frozen), x), y)

    each = fgrad.per_example_grad(loss, in_axes=1)(params, *batch)
    (truth.flat(each.dense(), 1).norm(dim=1) if form == "dense" else each.norm()).sum().backward()

    total, decoder = 0, list(model.decoder.parameters())
    for index in range(len(each)):
        grads = torch.autograd.grad(
            regress(model, *truth.example(batch, index, 1)), decoder, create_graph=True
        )
        total += torch.cat([g.flatten() for g in grads]).norm()
    # The decoder runs one step from a zero state, so its recurrent weight has no effect.
    assert not state.pop("decoder.lstm.weight_hh_l0").grad.any()
    assert_each_is_the_gradient({name: tensor.grad for name, tensor in state.items()}, total, model)


@both_versions
def test_d_check_finds_the_coupling(is_buggy):
    report = fgrad.check(*truth.functional(Forecaster(is_buggy), regress, "decoder"), *series(), in_axes=1)
    assert report.error < 1e-9
    assert report.coupled is is_buggy
    assert report.ok is not is_buggy
    assert ("batch_first" in repr(report)) is is_buggy
