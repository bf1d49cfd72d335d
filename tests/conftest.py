import os

import pytest
import torch

from fgrad._staging import compiling

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that reach the compiler. They run as they are, since compiling takes seconds."""
    graphs = []
    monkeypatch.setattr(compiling, "build", lambda graph, *rest: graphs.append(graph) or graph)
    return graphs


@pytest.fixture
def really_compiled(monkeypatch):
    """The graphs that reach the compiler, or the code that it has stored."""
    graphs, build = [], compiling.build
    monkeypatch.setattr(compiling, "build", lambda graph, *rest: graphs.append(graph) or build(graph, *rest))
    return graphs
