"""Graphs of differing sizes, against the plain loop in float64."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as layers
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.utils import add_self_loops, degree, to_dense_batch

import fgrad
from fgrad.per_example.engine import GradientPass
from tests.truth import assert_close, assert_matches, flat, functional

pytestmark = pytest.mark.usefixtures("float64")
W = 12
SIZES = [5, 3, 6, 2, 4, 7, 4, 5, 9, 3]


def graph(nodes, number):
    edges = torch.randint(nodes, (2, 0 if number == 3 else 2 * nodes))  # with loops, and nodes without edges
    return Data(
        x=torch.randn(nodes, W),
        edge_index=edges,
        edge_attr=torch.rand(edges.shape[1], W),
        kind=torch.randint(5, (nodes,)),
        y=torch.tensor([number % 3]),
        more={"x": torch.zeros(nodes)},
        name="odd" if number == 4 else "plain",
    )


@pytest.fixture
def graphs():
    return [graph(nodes, number) for number, nodes in enumerate(SIZES)]


class Net(nn.Module):
    def __init__(self, conv, pool=layers.global_mean_pool, before=None, call=None):
        super().__init__()
        self.before, self.convs, self.head = before, nn.ModuleList([conv(), conv()]), nn.Linear(W, 3)
        self.pool, self.call = pool, call or (lambda conv, x, g: conv(x, g.edge_index))

    def forward(self, g):
        x = g.x if self.before is None else g.x + self.before(g.kind)
        for conv in self.convs:
            x = x + self.call(conv, x, g).tanh()
        return self.head(self.pool(x, g.batch))


def mlp(middle):
    return nn.Sequential(nn.Linear(W, W), middle, nn.ReLU(inplace=True), nn.Linear(W, W))


def gcn():
    return layers.GCNConv(W, W)


def with_edges(conv, x, g):
    return conv(x, g.edge_index, g.edge_attr)


class Handwritten(layers.MessagePassing):
    def forward(self, x, edges):
        edges, _ = add_self_loops(edges, num_nodes=x.size(0))
        x = x.view(x.size(0) * 3, -1).softmax(-1).reshape(x.shape) / x.size(-1) ** 0.5
        assert x.size(0) > 0
        assert isinstance(x.size(0), int)
        return self.propagate(edges, x=x / degree(edges[1], x.shape[0])[:, None], size=(x.size(0),) * 2)


class VirtualNode(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.conv = nn.Embedding(1, W), gcn()

    def forward(self, g):
        node = self.start(g.y.new_zeros(g.num_graphs))
        x = self.conv(g.x + node[g.batch], g.edge_index)
        return (node + layers.global_add_pool(x, g.batch, g.num_graphs))[:, :3]


MODELS = {
    "virtual node": VirtualNode,
    "gcn": lambda: Net(gcn),
    "weighted gcn": lambda: Net(gcn, call=lambda conv, x, g: conv(x, g.edge_index, g.edge_attr[:, 0])),
    "gat": lambda: Net(lambda: layers.GATConv(W, W // 2, heads=2), layers.global_max_pool),
    "gatv2, edges": lambda: Net(lambda: layers.GATv2Conv(W, W, edge_dim=W), call=with_edges),
    "sage": lambda: Net(lambda: layers.SAGEConv(W, W, normalize=True), layers.global_add_pool),
    "gin": lambda: Net(lambda: layers.GINConv(mlp(nn.BatchNorm1d(W).eval()), train_eps=True)),
    "gine": lambda: Net(lambda: layers.GINEConv(mlp(nn.LayerNorm(W))), call=with_edges),
    "embedding": lambda: Net(lambda: layers.GraphConv(W, W), before=nn.Embedding(5, W, padding_idx=1)),
    "sizes in shapes": lambda: Net(Handwritten),
    "transformer": lambda: Net(
        lambda: layers.TransformerConv(W, W), layers.AttentionalAggregation(nn.Linear(W, 1))
    ),
    "graph norm": lambda: Net(lambda: layers.GraphNorm(W), call=lambda norm, x, g: norm(x, g.batch)),
}


def classify(forward, g):
    return F.cross_entropy(forward(g), g.y)


def loop(model, loss, examples):
    names, tensors = zip(*model.named_parameters(), strict=True)
    losses = [loss(model, *example) for example in examples]
    grads = [torch.autograd.grad(value, tensors, materialize_grads=True) for value in losses]
    return torch.stack(losses).detach(), dict(
        zip(names, map(torch.stack, zip(*grads, strict=True)), strict=True)
    )


def alone(graphs):
    return [[Batch.from_data_list([g])] for g in graphs]


def assert_together(model, loss, batch, examples, **options):
    """The loop would warn, which is an error here."""
    pure, params = functional(model, loss)
    each = fgrad.per_example_grad(pure, **options)(params, *batch)
    assert "loop" not in each.routes.values()
    assert_matches(each, *loop(model, loss, examples))


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_networks_take_one_pass(make, graphs):
    assert_together(make(), classify, [Batch.from_data_list(graphs)], alone(graphs))


def on_nodes(forward, g):
    return forward(g)[g.batch]


LOSSES = {
    "sum": lambda f, g: F.nll_loss(f(g).log_softmax(1), g.y, reduction="sum"),
    "class weights": lambda f, g: F.cross_entropy(
        f(g), g.y, torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1
    ),
    "regression": lambda f, g: F.l1_loss(f(g)[:, 0], g.y.double()) + 0.5 * f(g).square().mean().sqrt(),
    "nodes": lambda f, g: F.cross_entropy(on_nodes(f, g) * g.x[:, :3], g.kind % 3),
    "ratio": lambda f, g: (on_nodes(f, g) * g.x[:, :3]).sum() / (g.kind + 1).sum(),
    "stacked": lambda f, g: torch.stack([classify(f, g), f(g).abs().mean()]).square().sum(0),
    "by the count": lambda f, g: f(g).square().sum() / g.num_graphs,
    "by the length": lambda f, g: classify(f, g) + f(g).sum() / len(g.y) + f(g).sum() * (len(g) > 1),
    "edges": lambda f, g: (on_nodes(f, g)[g.edge_index[0]] * g.edge_attr[:, :3]).sum(),
    "flat": lambda f, g: F.binary_cross_entropy_with_logits(
        f(g).view(-1), f(g).detach().cos().abs().flatten()
    ),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_each_graph_has_its_own_sums(loss, graphs):
    assert_together(Net(gcn), loss, [Batch.from_data_list(graphs)], alone(graphs))


@pytest.mark.parametrize(
    "loss",
    [
        lambda forward, graphs: classify(forward, Batch.from_data_list(graphs)),
        lambda forward, graphs: classify(forward, graphs[0]),
        lambda forward, graphs: sum(classify(forward, g) for g in graphs),
        lambda forward, graphs: forward(Data(graphs[0].x, graphs[0].edge_index)).square().sum(),
    ],
)
def test_a_list_of_graphs(loss, graphs):
    assert_together(Net(gcn), loss, [graphs], [[[g]] for g in graphs])


def test_a_loss_may_write_to_the_graphs_of_a_list(graphs):
    def loss(w, graphs):
        graphs[0].x *= 2
        graphs[0].x = graphs[0].x + 1
        return (graphs[0].x @ w).sum()

    before = [g.x.clone() for g in graphs]
    each = fgrad.per_example_grad(loss)(torch.ones(W), graphs)
    assert_close(each.dense(), torch.stack([(2 * x + 1).sum(0) for x in before]))
    assert all(torch.equal(g.x, x) for g, x in zip(graphs, before, strict=True))


def test_chunks_further_arguments_and_wide_layers(graphs):
    def loss(forward, g, weights, scale):
        return (weights * F.cross_entropy(forward(g) * scale, g.y, reduction="none")).mean()

    graphs, weights, scale = graphs * 2, torch.rand(20), torch.randn(3)
    model = Net(lambda: layers.GINConv(nn.Sequential(nn.Linear(W, 64), nn.Linear(64, 64), nn.Linear(64, W))))
    examples = [[g, weights[i : i + 1], scale] for i, (g,) in enumerate(alone(graphs))]
    batch = Batch.from_data_list(graphs), weights, scale
    assert_together(model, loss, batch, examples, in_axes=(0, 0, None), chunk_size=10)


def test_aux_a_penalty_and_purity(graphs):
    def loss(params, g):
        g.x *= 2
        pooled = layers.global_mean_pool(g.x @ params["w"].T, g.batch)
        return pooled.square().mean() + params["w"].square().sum(), pooled

    params, batch = {"w": torch.randn(2, W)}, Batch.from_data_list(graphs)
    each, aux = fgrad.per_example_grad(loss, has_aux=True)(params, batch)
    assert torch.equal(batch.x, torch.cat([g.x for g in graphs]))
    grads, auxes = fgrad.tree.stack([fgrad.grad(loss, has_aux=True)(params, g) for (g,) in alone(graphs)])
    assert_close(each.dense(), grads)
    assert_close(aux, auxes)


def test_two_kinds_of_node():
    def pair(n):
        g = HeteroData()
        g["a"].x, g["b"].x = torch.randn(n, W), torch.randn(n + 1, W)
        g["featureless"].num_nodes = n
        g["a", "b"].edge_index = torch.randint(n, (2, n))
        return g

    def loss(forward, g):
        x = forward((g["a"].x, g["b"].x), g["a", "b"].edge_index)
        return layers.global_add_pool(x, g["b"].batch).tanh().mean()

    pairs = list(map(pair, SIZES))
    assert_together(layers.SAGEConv(W, 2), loss, [Batch.from_data_list(pairs)], alone(pairs))


def rare(g):
    """1 for a graph that is neither the largest nor the smallest, and else 0."""
    return layers.global_max_pool((g.x[:, :1] > 50).double(), g.batch)


def written_through_a_view(forward, g):
    table = torch.zeros(g.num_graphs, 2)
    table[:, :1] = rare(g)
    return classify(forward, g) + (forward(g)[:, :2] * table * table.mean()).mean()


COUPLED = {
    "batch statistics": lambda f, g: classify(
        f, g.update({"x": F.batch_norm(g.x, None, None, training=True)})
    ),
    "centring": lambda f, g: classify(f, g.update({"x": g.x - g.x.mean(0)})),
    "a rare cap": lambda f, g: classify(
        f, g.update({"x": g.x.minimum(g.x.max() - 1 + 99 * (g.x.max() < 50))})
    ),
    "a rare branch": lambda f, g: classify(f, g) * (1 if (g.x > 50).all(0).any() else 2),
    "a rare value": lambda f, g: classify(f, g) * (2 if rare(g).tolist()[0][0] else 1),
    "a rare name": lambda f, g: classify(f, g) * (2 if g.name[0] == "odd" else 1),
    "a rare term by size": lambda f, g: classify(f, g) + (rare(g) * f(g)).sum() / g.num_nodes**0.5,
    "a rare neighbour": lambda f, g: (f(g) * (1 + rare(g)[torch.arange(len(g.y)) - 1])).mean(),
    "a view": written_through_a_view,
    "small graphs": lambda f, g: classify(f, g) if g.num_nodes > 2 else f(g).sum(),
    "positions": lambda f, g: classify(f, g.update({"x": g.x * torch.arange(g.num_nodes)[:, None]})),
    "pairs": lambda f, g: (f(g) @ f(g).T).mean(),
    "the first graph": lambda f, g: f(g)[0].sum(),
}


@pytest.mark.parametrize("loss", COUPLED.values(), ids=COUPLED)
def test_what_mixes_graphs_takes_the_loop(loss, graphs):
    graphs[4].x[:, 0] = 60
    model = Net(gcn)
    pure, params = functional(model, loss)
    with pytest.warns(fgrad.FgradWarning, match="cannot run as one batch"):
        each = fgrad.per_example_grad(pure)(params, Batch.from_data_list(graphs))
    losses, dense = loop(model, loss, alone(graphs))
    assert_close(each.loss, losses)
    assert_close(each.dense(), dense)


# Each is true of just one graph, which is neither the smallest nor the largest.
BY_SIZE = {
    "nodes": lambda g: g.num_nodes == 6,
    "a threshold": lambda g: 11 < g.num_edges < 13,
    "a float": lambda g: 0.5 * g.x.shape[0] == 3,
    "len": lambda g: len(g.batch) == 6,
    "range": lambda g: len(range(g.x.size(0))) == 6,
    "min": lambda g: min(g.x.size(-2), 7) % 5 == 1,
    "numel": lambda g: g.x.numel() == 6 * W,
    "a copy": lambda g: len(copy.deepcopy(g).x) == 6,
    "data": lambda g: len(g.x.data) == 6,
    "a dict": lambda g: len(g.more["x"]) == 6,
    "a shape": lambda g: g.x.shape == (6, W),
    "a stride": lambda g: g.x.T.contiguous().stride(0) == 6,
    "ptr": lambda g: g.ptr[1] == 6,
    "the batch vector": lambda g: (g.batch == 0).sum() == 6,
    "ones": lambda g: torch.ones(g.num_nodes).sum() == 6,
    "ones_like": lambda g: len(torch.ones_like(g.x)) == 6,
    "expand_as": lambda g: len(torch.ones(W).expand_as(g.x)) == 6,
    "a slice": lambda g: len(g.x[5:7]) == 1,
    "padding": lambda g: to_dense_batch(g.x, g.batch)[1].shape[1] == 6,
    "a script": lambda g: torch.jit.CompilationUnit("def f(x): return x * (len(x) == 6)\n").f(g.x).any(),
}


@pytest.mark.parametrize("is_special", BY_SIZE.values(), ids=BY_SIZE)
def test_python_never_takes_the_size_of_the_union_for_that_of_a_graph(is_special, graphs):
    def loss(w, g):
        return (g.x @ w).sum() * (2 if is_special(g) else 1)

    with pytest.warns(fgrad.FgradWarning, match="cannot run as one batch"):
        each = fgrad.per_example_grad(loss)(torch.ones(W), Batch.from_data_list(graphs))
    assert_close(each.dense(), torch.stack([g.x.sum(0) * (1 + (g.num_nodes == 6)) for g in graphs]))
    of_list = fgrad.per_example_grad(lambda w, graphs: loss(w, Batch.from_data_list(graphs)))
    with warnings.catch_warnings(action="ignore", category=fgrad.FgradWarning):
        assert_close(of_list(torch.ones(W), graphs).dense(), each.dense())


def test_the_numbers_of_nodes_are_those_of_the_graph_alone():
    def loss(w, g):
        return ((g.x @ w)[g.edge_index[0]] * (g.edge_index[0] % 2)).sum()

    # Only the third and the fourth graph start at an odd number.
    graphs = [Data(torch.randn(n, W), torch.arange(n).repeat(2, 1)) for n in (4, 5, 4, 5, 2, 8, 4, 4)]
    with pytest.warns(fgrad.FgradWarning, match="numbers of nodes"):
        each = fgrad.per_example_grad(loss)(torch.ones(W), Batch.from_data_list(graphs))
    assert_close(each.dense(), torch.stack([g.x[1::2].sum(0) for g in graphs]))


def test_a_size_that_all_graphs_share_is_a_plain_number():
    def loss(forward, g):
        return forward(g).square().sum() / g.num_nodes**0.5 * (2 if len(g.x) == 4 else 1)

    graphs = [graph(4, number).update({"num_nodes": 4}) for number in range(8)]
    assert_together(Net(gcn), loss, [Batch.from_data_list(graphs)], alone(graphs))


def test_a_parameter_without_a_rule_takes_the_loop(graphs):
    model = Net(lambda: layers.GINConv(mlp(nn.PReLU())))
    pure, params = functional(model, classify)
    with pytest.warns(fgrad.FgradWarning, match="cannot be cut by graph"):
        each = fgrad.per_example_grad(pure)(params, Batch.from_data_list(graphs))
    assert_close(each.dense(), loop(model, classify, alone(graphs))[1])


def test_a_few_graphs_a_second_derivative_and_check(graphs):
    model = Net(gcn)
    pure, params = functional(model, classify)
    few = fgrad.per_example_grad(pure)(params, Batch.from_data_list(graphs[:3]))
    assert_close(few.dense(), loop(model, classify, alone(graphs[:3]))[1])
    batch = Batch.from_data_list(graphs)
    with warnings.catch_warnings(action="ignore", category=fgrad.FgradWarning):
        found = fgrad.grad(lambda p: fgrad.per_example_grad(pure)(p, batch).norm().sum())(params)
    norms = fgrad.grad(lambda p: sum(fgrad.tree.norm(fgrad.grad(pure)(p, g)) for (g,) in alone(graphs)))
    assert_close(found, norms(params))
    assert fgrad.check(pure, params, batch).ok


def test_large_graphs_take_the_loop_without_a_warning():
    model, graphs = Net(gcn), [graph(500 + number, number) for number in range(8)]
    pure, params = functional(model, classify)
    each = fgrad.per_example_grad(pure)(params, Batch.from_data_list(graphs))
    assert set(each.routes.values()) == {"loop"}
    assert_close(each.dense(), loop(model, classify, alone(graphs))[1])


def test_scores_of_a_loader(graphs, monkeypatch):
    model = Net(gcn)
    pure, params = functional(model, classify)
    fitted = fgrad.influence.fit(pure, params, DataLoader(graphs, 10), method="dot", progress=False)
    rows = flat(loop(model, classify, alone(graphs))[1], 1)
    monkeypatch.delattr(GradientPass, "_in_loop")
    assert_close(fitted.scores(DataLoader(graphs, 10)), rows @ rows.T)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "ekfac"])
def test_curvature_is_that_of_the_loop(graphs, method, monkeypatch):
    pure, params = functional(Net(gcn), classify)

    def scores():
        fitted = fgrad.influence.fit(pure, params, DataLoader(graphs, 10), method=method, progress=False)
        return fitted.scores(DataLoader(graphs, 10))

    together = scores()
    monkeypatch.setattr(GradientPass, "_as_union", lambda *_: None)
    assert_close(together, scores(), 1e-7)


@pytest.mark.parametrize(
    ("name", "message"), [("edge_index", "has changed since"), ("extra", "was set after this Batch")]
)
def test_a_batch_that_was_changed_is_refused(graphs, name, message):
    batch = Batch.from_data_list(graphs)
    batch[name] = batch.edge_index[:, 1:]
    with pytest.raises(ValueError, match=message):
        fgrad.per_example_grad(lambda w, g: (g.x @ w).sum())(torch.ones(W), batch)
