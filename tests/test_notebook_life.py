"""Re-running a cell, redefining a class and interrupting leave nothing broken, and calls leak nothing."""

import dataclasses
import gc
import random
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from tests.truth import assert_close

CELL = """
@dataclasses.dataclass
class Batch:
    x: torch.Tensor

class Pair:
    def __init__(self, items):
        self.items = items

fgrad.tree.register_node(Pair, lambda pair: (pair.items, None), lambda static, items: Pair(items))

class Net(nn.Linear):
    def forward(self, x):
        total = torch.zeros(len(x), 1)
        total += SCALE * super().forward(x)
        return total

apply, params, _ = fgrad.nn.make_functional(Net(2, 1))

def loss(params, batch, pair):
    return apply(params, batch.x + pair.items[0]).sum()

x = torch.eye(2)
result = fgrad.per_example_grad(loss)(params, Batch(x), Pair([x])).dense()["weight"][:, 0]
"""


def test_a_cell_runs_again_with_its_classes_redefined():
    names = {"__name__": __name__, "dataclasses": dataclasses, "torch": torch, "nn": nn, "fgrad": fgrad}
    kept = []
    for scale in (1, 1, 3):
        exec(CELL.replace("SCALE", str(scale)), names)
        assert_close(names["result"], 2.0 * scale * torch.eye(2))
        kept.append((names["apply"], names["params"]))
    first, params = kept[0]
    assert_close(fgrad.grad(lambda p: first(p, torch.ones(1, 2)).sum())(params)["weight"], torch.ones(1, 2))


class Job:
    def __init__(self):
        model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
        self.apply, self.params, _ = fgrad.nn.make_functional(model)
        self.data = torch.randn(4, 2), torch.arange(4) % 2

    def loss(self, params, x, y):
        return F.cross_entropy(self.apply(params, x), y)

    def per_example(self):
        return fgrad.per_example_grad(lambda *given: self.loss(*given))(self.params, *self.data).norm()

    def nested(self):
        each = fgrad.vmap(fgrad.grad(lambda p, x, y: self.loss(p, x[None], y[None])), (None, 0, 0))
        return fgrad.jvp(lambda p: each(p, *self.data), (self.params,), (self.params,))[1]["0.bias"]

    def influence(self):
        return fgrad.influence.fit(self.loss, self.params, self.data, method="ekfac").scores(self.data)


def torch_state():
    return [
        torch.is_grad_enabled(),
        torch.overrides._get_current_function_mode_stack(),
        torch._C._functorch.maybe_current_level(),
        torch._C._is_torch_function_all_disabled(),
        torch.autograd.forward_ad._current_level,
        vars(torch.autograd.Function)["apply"],
        torch.cond,
        torch.rand(1).shape,  # draws are refused while a map runs
    ]


def interrupted(work, at):
    """Raises where a signal would: between two calls. Gives how many calls there were."""
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        if event in ("call", "c_return"):
            count += 1
            if count == at:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(on_event)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", ["per_example", "nested", "influence"])
def test_an_interrupt_at_any_moment_leaves_torch_and_fgrad_working(name):
    work = getattr(Job(), name)
    expected, before = work(), torch_state()
    calls = interrupted(work, 0)
    for at in random.Random(0).sample(range(1, calls), 15 if name == "influence" else 150):
        interrupted(work, at)
        assert torch_state() == before, at
    assert_close(work(), expected)


@pytest.mark.parametrize(("name", "calls"), [("per_example", 300), ("influence", 30)])
def test_many_calls_leak_nothing(name, calls):
    def held(count):
        for _ in range(count):
            getattr(Job(), name)()
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # the interpreter's own
        return sum(
            type(item) in (torch.Tensor, nn.Parameter) for item in gc.get_objects()
        ), sys.getallocatedblocks()

    tensors, blocks = held(10)
    later_tensors, later_blocks = held(calls)
    assert later_tensors == tensors
    assert later_blocks - blocks < 100


@pytest.mark.parametrize("name", ["per_example", "nested"])
def test_the_activations_of_a_call_are_freed_without_the_collector(name):
    job = Job()
    getattr(job, name)()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        getattr(job, name)()
        gc.collect()
        assert not [item for item in gc.garbage if type(item) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_importing_loads_no_optional_library():
    heavy = [
        "matplotlib",
        "safetensors",
        "scipy",
        "sympy",
        "torch._dynamo",
        "numpy.random",
        "fgrad.influence",
    ]
    code = f"import sys, fgrad; assert not [name for name in {heavy} if name in sys.modules]"
    subprocess.run([sys.executable, "-c", code], check=True)
