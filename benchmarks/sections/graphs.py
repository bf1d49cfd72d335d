"""Per-graph gradients of torch_geometric networks, against the plain loop."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as layers
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

import fgrad
from benchmarks.options import Options
from benchmarks.report import Cell, at_most, milliseconds, table
from benchmarks.timing import interleaved

FEATURES, WIDTH, CLASSES = 16, 64, 3
CONVOLUTIONS = {
    "GCNConv": layers.GCNConv,
    "GATConv": lambda inputs, outputs: layers.GATConv(inputs, outputs // 4, heads=4),
    "SAGEConv": layers.SAGEConv,
    "GINConv": lambda inputs, outputs: layers.GINConv(
        nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs)), train_eps=True
    ),
}


class Network(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(CONVOLUTIONS[name](n, WIDTH) for n in (FEATURES, WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor) -> Tensor:
        for convolution in self.convolutions:
            x = convolution(x, edges).relu()
        return self.head(layers.global_mean_pool(x, batch))


def graph(nodes: int) -> Data:
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(
        torch.randn(nodes, FEATURES), torch.cat([edges, edges.flip(0)], 1), y=torch.randint(CLASSES, (1,))
    )


def row(name: str, size: int, options: Options) -> list[Cell]:
    torch.manual_seed(0)
    model, graphs = Network(name), list(map(graph, torch.randint(10, 50, (size,)).tolist()))
    apply, params, frozen = fgrad.nn.make_functional(model)
    whole, singles = Batch.from_data_list(graphs), [Batch.from_data_list([one]) for one in graphs]

    def loss(params: dict[str, Tensor], batch: Batch) -> Tensor:
        return F.cross_entropy(apply(params | frozen, batch.x, batch.edge_index, batch.batch), batch.y)

    def norm(one: Batch) -> Tensor:
        value = F.cross_entropy(model(one.x, one.edge_index, one.batch), one.y)
        return torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()))]).norm()

    of_list = fgrad.per_example_grad(lambda params, graphs: loss(params, Batch.from_data_list(graphs)))
    runs = {
        "loop": lambda: torch.stack(list(map(norm, singles))),
        "collating loop": lambda: torch.stack([norm(Batch.from_data_list([one])) for one in graphs]),
        "batch": lambda: fgrad.per_example_grad(loss)(params, whole).norm(),
        "list": lambda: of_list(params, graphs).norm(),
    }
    expected, *others = (run() for run in runs.values())
    for found in others:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    times = interleaved(runs, 0, 1 if options.quick else 7, warm_up=False)
    ratios = [at_most(times["batch"] / times["loop"], 1), at_most(times["list"] / times["collating loop"], 1)]
    return [name, str(size), milliseconds(times["loop"]), *ratios]


def main(options: Options) -> None:
    table(
        f"The gradient's norm for each graph of 10 to 49 nodes, with three layers of width {WIDTH}. "
        "The loss of a list collates it, in fgrad and in the loop.",
        ["layer", "graphs", "plain loop", "`Batch` / loop", "list / loop"],
        (
            row(name, size, options)
            for name in CONVOLUTIONS
            for size in ((32,) if options.quick else (16, 32, 128))
        ),
    )
