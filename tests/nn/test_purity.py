import copy
import ctypes
import gc
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


class Writer(nn.Module):
    def __init__(self, *writes):
        super().__init__()
        self.fc, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.constant, self.array = torch.ones(3), np.ones(3)
        self.calls, self.history, self.notes = 0, [], types.SimpleNamespace()
        self.writes = writes

    def forward(self, x):
        with torch.no_grad():
            for write in self.writes:
                write(self, x)
        extra = self.calls + len(self.history) + len(vars(self.notes)) + float(self.array.sum())
        return self.fc(x) * self.constant + self.norm.running_mean + extra


def subtract(model, x):
    model.fc.weight -= 0.5


WRITES = {
    "in_place": lambda m, x: m.fc.weight.mul_(2),
    "augmented": subtract,
    "item": lambda m, x: m.fc.weight.__setitem__(0, 3.0),
    "view": lambda m, x: m.fc.weight.t()[1].zero_(),
    "data": lambda m, x: m.fc.bias.data.add_(1),
    "set_data": lambda m, x: setattr(m.fc.bias, "data", torch.ones(3)),
    "out": lambda m, x: torch.add(x[0], 1, out=m.fc.bias.data),
    "numpy": lambda m, x: m.fc.bias.detach().numpy().fill(2),
    "flag": lambda m, x: F.relu(m.fc.weight, True),
    "init": lambda m, x: nn.init.constant_(m.fc.bias, 4),
    "foreach": lambda m, x: torch._foreach_add_(list(m.parameters()), 1),
    "operator": lambda m, x: torch.ops.aten.add_.Scalar(m.fc.bias, 1),
    "load": lambda m, x: m.fc.load_state_dict({"bias": x[0]}, strict=False),
    "max_norm": lambda m, x: F.embedding(torch.arange(3), m.fc.weight, max_norm=0.1),
    "statistics": lambda m, x: m.norm(x),
    "new_parameter": lambda m, x: setattr(m.fc, "bias", nn.Parameter(torch.ones(3))),
    "constant": lambda m, x: m.constant.add_(1),
    "array": lambda m, x: m.array.fill(2),
    "attribute": lambda m, x: setattr(m, "calls", m.calls + 1),
    "list": lambda m, x: m.history.append(x),
    "empty_object": lambda m, x: setattr(m.notes, str(len(vars(m.notes))), x),
    "hook": lambda m, x: m.fc.register_forward_hook(lambda module, args, output: output * 2),
    "mode": lambda m, x: m.eval(),
    "freeze": lambda m, x: m.fc.bias.requires_grad_(False),
    "zero_grad": lambda m, x: m.zero_grad(set_to_none=False),
    "argument": lambda m, x: x.mul_(2),
    "argument_numpy": lambda m, x: x.detach().numpy()[0].fill(1),
    "argument_flag": lambda m, x: setattr(x, "requires_grad", True),
}


def snapshot(model, *tensors):
    tensors = [*model.parameters(), *model.buffers(), model.constant, *tensors]
    return (
        [(t.tolist(), t.requires_grad, t.grad is None or t.grad.tolist(), dict(vars(t))) for t in tensors],
        [(m.training, len(m._forward_hooks), list(vars(m))) for m in model.modules()],
        (model.calls, len(model.history), dict(vars(model.notes)), model.array.tolist()),
        torch.get_rng_state().tolist(),
    )


def check(writes, *, copies=True, tracked=True):
    model, x = Writer(*writes), torch.randn(4, 3)
    truth = copy.deepcopy(model)
    apply, params, frozen = fgrad.nn.make_functional(model, copy=copies)
    for p in params.values():
        p.requires_grad_(tracked).grad = torch.ones_like(p)
    state = fgrad.merge(params, frozen)
    before = snapshot(model, x, *state.values())
    parameters = dict(truth.named_parameters())
    expected = truth(x.clone())
    for _ in range(2):
        output = apply(state, x)
        assert_close(output, expected)
    if tracked:
        actual, wanted = (
            torch.autograd.grad(y.sin().sum(), tensors["fc.weight"])[0]
            for y, tensors in ((output, params), (expected, parameters))
        )
        assert_close(actual, wanted)
    assert snapshot(model, x, *state.values()) == before


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_acts_within_the_call_and_nowhere_else(name, tracked):
    check([WRITES[name]], copies=tracked, tracked=tracked)


@pytest.mark.parametrize("seed", range(25))
def test_random_sequences_of_writes(seed):
    choose = random.Random(seed)
    writes = choose.choices(list(WRITES.values()), k=6)
    check(writes, copies=choose.random() < 0.5, tracked=choose.random() < 0.5)


def test_nothing_changes_after_an_exception():
    model, x = Writer(*WRITES.values(), lambda m, x: 1 / 0), torch.randn(4, 3)
    apply, params, frozen = fgrad.nn.make_functional(model, copy=False)
    before = snapshot(model, x), vars(torch.autograd.Function)["apply"]
    with pytest.raises(ZeroDivisionError):
        apply(fgrad.merge(params, frozen), x)
    assert (snapshot(model, x), vars(torch.autograd.Function)["apply"]) == before
    assert torch.rand(2).shape == (2,)


def test_a_bare_except_cannot_let_a_write_through():
    def careless(model, x):
        try:  # noqa: SIM105
            model.fc.weight.mul_(2)
        except:  # noqa: E722
            pass

    check([careless])


def test_a_flag_can_be_set_on_an_argument_that_has_it():
    apply, params, frozen = fgrad.nn.make_functional(Writer(WRITES["argument_flag"]))
    x = torch.ones(2, 3, requires_grad=True)
    apply(fgrad.merge(params, frozen), x).sum().backward()
    assert_close(x.grad[0], params["fc.weight"].sum(0))


def test_backward_in_forward_never_reaches_the_state():
    def saliency(model, x):
        model(x.requires_grad_()).sum().backward()
        return x.grad

    apply, params, _ = fgrad.nn.make_functional(nn.Linear(3, 1))
    apply = apply.using(method=saliency)
    assert_close(apply(params, torch.ones(3)), params["weight"][0])
    with pytest.raises(RuntimeError, match=r"calls backward\(\) at .*test_purity.*torch.autograd.grad"):
        apply({name: p.requires_grad_() for name, p in params.items()}, torch.ones(3))
    assert params["weight"].grad is None


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_cannot_write_to_the_state():
    model = torch.jit.script(nn.Embedding(3, 4, max_norm=0.1))
    apply, params, _ = fgrad.nn.make_functional(model)
    before = params["weight"].clone()
    assert_close(apply(params, torch.arange(3)), model(torch.arange(3)))
    assert torch.equal(params["weight"], before)


def test_containers_and_objects_among_the_arguments_are_copied():
    def scribble(model, batch, box, array, other):
        batch.pop("x").zero_()
        box.items.append(box.tensor.add_(1))
        array.fill(0)
        other(torch.randn(4, 2, generator=box.generator))
        return box

    apply, params, _ = fgrad.nn.make_functional(nn.Linear(2, 2))
    batch, array, other = {"x": torch.ones(1)}, np.ones(1), nn.BatchNorm1d(2)
    box = types.SimpleNamespace(items=[], tensor=torch.ones(1), generator=torch.Generator())
    drawn = box.generator.get_state()
    assert apply.using(method=scribble)(params, batch, box, array, other=other).items == [2]
    assert (batch["x"], box.items, box.tensor, array, other.num_batches_tracked) == (1, [], 1, 1, 0)
    assert torch.equal(box.generator.get_state(), drawn)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_hugging_face_cache_is_extended_only_in_the_output():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=11, n_positions=8)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(11, (2, 5))
    apply, params, frozen = fgrad.nn.make_functional(model)
    state, empty = fgrad.merge(params, frozen), transformers.DynamicCache()
    cache = apply(state, tokens[:, :4], past_key_values=empty).past_key_values
    for _ in range(2):
        output = apply(state, tokens[:, 4:], past_key_values=cache)
        assert_close(output.logits, model(tokens).logits[:, 4:])
    assert [c.get_seq_length() for c in (empty, cache, output.past_key_values)] == [0, 4, 5]


def test_changing_the_model_does_not_change_apply():
    model, x = Writer(), torch.randn(4, 3)
    apply, params, frozen = fgrad.nn.make_functional(model)
    expected = model(x)
    for write in WRITES.values():
        with torch.no_grad():
            write(model, x.clone())
    model.fc = nn.Identity()
    assert_close(apply(fgrad.merge(params, frozen), x), expected)


def test_two_threads_inside_the_same_forward():
    def both(model, x):
        barrier.wait(10)
        return F.dropout(model(x))

    apply, params, frozen = fgrad.nn.make_functional(Writer(WRITES["in_place"], WRITES["attribute"]))
    x = torch.randn(4, 3)

    def run(seed):
        state = fgrad.merge(fgrad.tree.scale(params, seed + 1.0), frozen)
        return apply.using(method=both, key=fgrad.random.key(seed))(state, x)

    barrier = threading.Barrier(1)
    expected = torch.stack([run(0), run(1)])
    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(torch.stack(list(pool.map(run, range(2)))), expected)


def test_a_thousand_calls_leak_nothing():
    apply, params, frozen = fgrad.nn.make_functional(Writer(WRITES["list"], WRITES["hook"]))
    state, x = fgrad.merge(params, frozen), torch.randn(4, 3)

    def objects_after(calls):
        for _ in range(calls):
            apply(state, x)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(1)
    assert objects_after(1000) - before < 200


class Noisy(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, x):
        if not self.training:
            return x
        if isinstance(self.generator, torch.Generator):
            return x + torch.rand((), generator=self.generator)
        return x + self.generator.random()


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize(
    "make", [random.Random, np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed]
)
def test_a_generator_that_the_model_owns_is_seeded_by_the_key(make):
    model, x, keys = Noisy(make(0)), torch.zeros(()), fgrad.random.split(fgrad.random.key(0), 3)
    apply, state, _ = fgrad.nn.make_functional(model)

    def draw(key):
        return apply.using(key=key)(state, x)

    drawn = torch.stack([draw(key) for key in keys])
    assert len(drawn.unique()) == 3
    assert draw(keys[0]) == drawn[0]
    assert torch.equal(fgrad.vmap(draw)(keys), drawn)
    assert fgrad.hvp(lambda w: w * w * draw(keys[0]), (x,), (x + 1,)) == 2 * drawn[0]
    with pytest.raises(RuntimeError, match="of its own without a key"):
        apply(state, x)
    assert apply.using(train=False)(state, x) == 0
    assert model(x) == Noisy(make(0))(x)


def test_a_generator_that_forward_seeds_needs_no_key():
    def fixed(model):
        return torch.rand(3, generator=model.generator.manual_seed(7))

    model = Noisy(torch.Generator().manual_seed(7))
    apply, state, _ = fgrad.nn.make_functional(model)
    assert torch.equal(apply.using(method=fixed)(state), fixed(model))


@pytest.mark.parametrize("transform", [lambda f: f, fgrad.grad, fgrad.vmap, fgrad.jit])
def test_seeding_in_forward_leaves_the_global_generator(transform):
    def seeding(model, x):
        torch.manual_seed(0)
        return x.sum()

    apply, state, _ = fgrad.nn.make_functional(nn.Identity())
    x, before = torch.rand(2), torch.get_rng_state()
    transform(lambda x: apply.using(method=seeding)(state, x))(x)
    assert torch.equal(torch.get_rng_state(), before)


def test_seeding_that_only_some_calls_reach():
    class Seeding(nn.Module):
        def forward(self, seed):
            return seed and torch.manual_seed(seed)

    apply, state, _ = fgrad.nn.make_functional(Seeding())
    before = torch.get_rng_state()
    for seed in 0, 0, 5:
        apply(state, seed)
    assert torch.equal(torch.get_rng_state(), before)


def halve(weight):
    weight.mul_(0.5)


def set_real(weight):
    weight.real = torch.zeros(3, 3)


def set_attribute(weight):
    weight.calls = getattr(weight, "calls", 0) + 1


UNREPORTED = {
    "torchscript": lambda: torch.jit.script(halve),
    "address": lambda: lambda weight: ctypes.memset(weight.data_ptr(), 0, 8),
    "storage": lambda: lambda weight: weight.untyped_storage().fill_(0),
    "real part": lambda: set_real,
    "attribute": lambda: set_attribute,
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", UNREPORTED)
def test_writes_that_torch_does_not_report_are_dropped_too(name):
    write, dtype = UNREPORTED[name](), torch.complex128 if name == "real part" else None
    model, x = nn.Linear(3, 3, dtype=dtype).requires_grad_(False), torch.randn(3, dtype=dtype)
    model.register_forward_pre_hook(lambda model, _: (write(model.weight), None)[1])
    apply, _, state = fgrad.nn.make_functional(model)
    before, expected = state["weight"].clone(), model(x)
    for _ in range(3):
        assert_close(apply(state, x), expected)
    assert torch.equal(state["weight"], before)
    assert not vars(state["weight"])


def test_a_write_that_nothing_foretells_is_an_error_once():
    def zero(model):
        set_real(model.weight)

    apply, state, _ = fgrad.nn.make_functional(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match='"weight" changed in place'):
        apply.using(method=zero)(state)
    state["weight"].fill_(1)
    apply.using(method=zero)(state)
    assert state["weight"].all()
