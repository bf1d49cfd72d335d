import datasets
import pytest
import torch
import torch.nn.functional as F
import torch_geometric
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fgrad
from fgrad._dataset.batches import Data
from fgrad._dataset.collated import Collated
from fgrad.influence import evaluate, fit, load, unrolled
from tests import truth

pytestmark = pytest.mark.usefixtures("float64")

GENERATOR = torch.Generator().manual_seed(0)
W = torch.randn(3, dtype=torch.float64, generator=GENERATOR)
STEPS = [torch.randn(n, 3, dtype=torch.float64, generator=GENERATOR) for n in (2, 3, 2, 1, 2, 2, 4)]
SGD = fgrad.optim.sgd(0.1)


def squares(w, x):
    return F.mse_loss((x @ w).tanh(), x[..., 0], reduction="sum")


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def padded_loss(w, x):
    return squares(w, x) / len(x)


def packed(rows):
    return {"x": torch.cat([row["x"] for row in rows])[None], "count": len(rows)}


def pairs_loss(w, x):
    chosen, rejected = (x @ w).sum(1).chunk(2)
    return F.binary_cross_entropy_with_logits(chosen - rejected, torch.ones_like(chosen))


def detection_loss(w, images, targets):
    return sum(squares(w, image) * t["boxes"].sum() for image, t in zip(images, targets, strict=True)) / len(
        images
    )


def graph_loss(w, graphs):
    source, target = graphs.edge_index
    pooled = torch_geometric.nn.global_add_pool(graphs.x[source] * graphs.x[target], graphs.batch[source])
    return F.mse_loss(pooled @ w, graphs.y)


def graph(x):
    nodes = torch.arange(len(x))
    return torch_geometric.data.Data(x=x, edge_index=torch.stack([nodes, nodes.roll(1)]), y=x[:1, 0])


DETECTIONS = [(x, {"boxes": x[1:].abs() + 1}) for x in STEPS]
GRAPHS = list(map(graph, STEPS))
KINDS = {
    "packing": ([{"x": x} for x in STEPS], packed, lambda w, b: squares(w, b["x"]) / b["count"]),
    "sorting": (STEPS, lambda rows: padded(sorted(rows, key=len)), padded_loss),
    "pairs": (
        [(x, x.sin()[:1]) for x in STEPS],
        lambda r: padded([a for a, _ in r] + [b for _, b in r]),
        pairs_loss,
    ),
    "counting": (STEPS, lambda rows: (padded(rows), len(rows)), lambda w, x, count: squares(w, x) / count),
    "scaling": (STEPS, lambda rows: padded(rows) / len(rows), lambda w, x: padded_loss(w, x * len(x))),
    "detection": (DETECTIONS, lambda rows: tuple(zip(*rows, strict=True)), detection_loss),
    "graphs": (GRAPHS, torch_geometric.loader.DataLoader(GRAPHS).collate_fn, graph_loss),
}


def called(kind, w, indices):
    rows, collate, loss = KINDS[kind]
    batch = collate([rows[index] for index in indices])
    return loss(w, *batch) if isinstance(batch, tuple) else loss(w, batch)


def gradients(kind):
    return torch.autograd.functional.jacobian(
        lambda w: torch.stack([called(kind, w, [i]) for i in range(7)]), W
    )


def loader(kind, size=7):
    return DataLoader(KINDS[kind][0], size, shuffle=True, collate_fn=KINDS[kind][1])


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_follow_the_definition(kind, size):
    rows, _, loss = KINDS[kind]
    g, hessian = gradients(kind), torch.autograd.functional.hessian(lambda w: called(kind, w, range(7)), W)
    expected = g @ torch.linalg.solve(hessian + 50 * torch.eye(3), g.T) / 7
    fitted = fit(loss, W, loader(kind, size), method="exact", curvature="hessian", damping=50.0)
    truth.assert_close(fitted.scores(loader(kind, 3)), expected)
    truth.assert_close(fitted.scores(rows[1]), expected[1:2])
    truth.assert_close(fitted.scores(rows[:3]), expected[:3])


@pytest.mark.parametrize("kind", ["packing", "pairs", "graphs"])
def test_gauss_newton_and_storing(kind, tmp_path):
    rows, _, loss = KINDS[kind]
    fitted = fit(loss, W, loader(kind), method="ekfac")
    fitted.save(tmp_path / "fit")
    truth.assert_close(
        load(tmp_path / "fit", loss, W, loader(kind, 2)).scores(rows[:2]), fitted.scores(rows[:2])
    )


def test_a_mean_over_packed_steps_weighs_by_length():
    def loss(w, x):
        return F.mse_loss(x @ w, x[..., 0])

    g = torch.autograd.functional.jacobian(lambda w: torch.stack([loss(w, x) for x in STEPS]), W)
    lengths = torch.tensor(list(map(len, STEPS))).double()
    data = DataLoader(STEPS, 4, collate_fn=lambda rows: torch.cat(rows)[None])
    truth.assert_close(fit(loss, W, data, method="dot").scores(data), g @ g.T * lengths / lengths.mean())


def test_lists_of_images_and_targets():
    data, g = tuple(map(list, zip(*DETECTIONS, strict=True))), gradients("detection")
    fitted = fit(detection_loss, W, data, method="dot")
    truth.assert_close(fitted.scores(data), g @ g.T)
    truth.assert_close(fitted.scores(DETECTIONS[0]), g[:1] @ g.T)


def test_a_collated_batch_is_no_set_of_queries():
    rows, collate, loss = KINDS["pairs"]
    with pytest.raises(ValueError, match="rows are not its examples"):
        fit(loss, W, loader("pairs"), method="dot").scores(collate(rows[:2]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches_are_sliced_and_checked_once(side):
    calls = []
    collate = lambda rows: calls.append(0) or pad_sequence(rows, True, padding_side=side)  # noqa: E731
    data = Data(DataLoader(STEPS, 3, collate_fn=collate), "data", 0, None)
    assert not any(isinstance(examples, Collated) for _, examples in data)
    calls.clear()
    assert len(list(data)) == len(calls)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_graphs_from_a_worker():
    data, g = torch_geometric.loader.DataLoader(GRAPHS, 4, num_workers=1), gradients("graphs")
    truth.assert_close(fit(graph_loss, W, data, method="dot").scores(GRAPHS), g @ g.T)


@pytest.mark.parametrize("kind", ["pairs", "graphs"])
def test_unrolling_and_retraining(kind):
    rows, _, loss = KINDS[kind]
    batches = [[0, 2, 4, 5, 6], [1, 3, 0]]

    def measured(weights):
        w = W.clone().requires_grad_()
        for batch in batches:
            value = sum(weights[i] * called(kind, w, [i]) for i in batch) / weights[batch].sum()
            w = w - 0.1 * torch.autograd.grad(value, w, create_graph=True)[0]
        return called(kind, w, [1])

    expected = -torch.autograd.functional.jacobian(measured, torch.ones(7))
    run = unrolled(loss, W, loader(kind), SGD, batches=batches, jit=True)
    truth.assert_close(run.scores(rows[1]), expected[None])

    kept = [0, 1, 3]
    after = W - 0.1 * torch.autograd.functional.jacobian(lambda w: called(kind, w, kept), W)
    trainer = evaluate.Trainer(loss, W, loader(kind), optimizer=SGD, epochs=1)
    found = trainer.retrain(torch.isin(torch.arange(7), torch.tensor(kept))[None], rows[5:])
    truth.assert_close(found.flatten(), torch.stack([called(kind, after, [i]) for i in (5, 6)]))


def test_each_example_gets_its_key():
    def loss(w, x, key):
        return squares(w, x) * fgrad.random.uniform(key, ())

    runs = [
        unrolled(
            loss,
            W,
            DataLoader(STEPS, collate_fn=collate),
            SGD,
            batches=[[6, 0, 2, 4, 5]],
            dropout_key=fgrad.random.key(0),
        )
        for collate in (padded, lambda rows: torch.cat(rows)[None])
    ]
    truth.assert_close(*(run.scores(STEPS[0][None], squares) for run in runs))


def test_the_loader_of_a_trainer_and_its_rows(tmp_path):
    def collate(rows):
        return {"x": padded([torch.tensor(row["x"]) for row in rows])}

    class Model(torch.nn.Module):
        def forward(self, x): ...

    table = datasets.Dataset.from_dict({"x": [x.tolist() for x in STEPS], "unused": list("abcdefg")})
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    data = transformers.Trainer(Model(), arguments, collate, table).get_train_dataloader()
    fitted, g = fit(lambda w, b: padded_loss(w, b["x"]), W, data, method="dot"), gradients("sorting")
    for queries, rows in (table, g), (table[1], g[1:2]), (table[:3], g[:3]):
        truth.assert_close(fitted.scores(queries), rows @ g.T)
