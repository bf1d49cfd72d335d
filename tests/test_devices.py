"""Everything follows the parameters' device. Without a GPU, the default device is the one to avoid."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fgrad
from fgrad._dataset import group
from fgrad._dataset.loaders import OrderedLoader
from fgrad._torch import devices
from fgrad.curvature import kronecker
from fgrad.influence.methods import METHODS, base, inverse
from tests.truth import assert_close, functional

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Model(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.table, self.conv, self.norm = nn.Embedding(9, 12), nn.Conv1d(12, 12, 1), nn.LayerNorm(12)
        self.layers = nn.Sequential(*(nn.Linear(12, 12) for _ in range(depth)))

    def forward(self, ids):
        return self.layers(self.norm(self.conv(self.table(ids).mT).mT)).mean(1)[:, :3]


def task(device, depth=1):
    torch.manual_seed(0)
    model, data = Model(depth).double(), (torch.randint(9, (6, 2)), torch.randint(3, (6,)))
    loss, params = functional(model.to(device), lambda forward, ids, y: F.cross_entropy(forward(ids), y))
    return lambda params, *batch: loss(params, *batch) + params["norm.weight"].square().sum(), params, data


def reductions(loss, params, data, key):
    each = fgrad.per_example_grad(loss)(params, *data)
    found = [each.dense(), each.norm(), each.dot(params), each.gram(), each.mean(), each.var()]
    return [*found, each.clipped_sum(0.1), each.project(8, key)]


def questions(loss, params, data, method):
    few_steps = {"damping": 10.0, "tolerance": 0.1}
    options = {"arnoldi": {"rank": 2}, "cg": few_steps, "lissa": few_steps, "projected": {"dim": 8}}.get(
        method, {}
    )
    name = "trak" if method == "projected" else method
    within = {"table.weight": slice(1, 8)}
    fitted = fgrad.influence.fit(loss, params, data, method=name, batch_size=4, within=within, **options)
    if method in ("cg", "lissa"):
        return [fitted.scores(data, reduction="mean")]
    found = [fitted.self_influence(), fitted.scores_by(data, {"part": {"conv": 0}, "whole": "**"})]
    if method == "ekfac":  # the rest is the same code for all methods
        found += [
            fitted.top_k(data, 2).values,
            fitted.group_effect(data, [[0, 5]]),
            fitted.token_scores(data, data),
        ]
    return found


def assert_same(found, expected, device, tolerance):
    for ours, theirs in zip(fgrad.tree.leaves(found), fgrad.tree.leaves(expected), strict=True):
        assert ours.device.type == device
        assert_close(ours.cpu(), theirs, tolerance)


@contextlib.contextmanager
def elsewhere(device):
    """On the CPU, a tensor that is made with no device lands on `meta`, and fails when it is used."""
    with torch.device("meta" if device == "cpu" else "cpu"):
        yield


DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_reductions_follow_the_parameters(device):
    (loss, params, data), key = task(device), fgrad.random.key(0)
    expected = reductions(*task("cpu"), key)
    with elsewhere(device):
        found = reductions(loss, params, fgrad.tree.to(data, device), key)
    assert_same(found, expected, device, 1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [*METHODS, "projected"])
def test_influence_follows_the_parameters_and_moves_the_data(device, method):
    expected, given = questions(*task("cpu"), method), task(device)
    with elsewhere(device):
        found = questions(*given, method)
    assert_same(found, expected, device, 1e-6)


class Waits(TorchFunctionMode):
    """Counts the calls for which a GPU would have to finish its work."""

    NAMES = frozenset(["__bool__", "__int__", "__float__", "__index__", "item", "tolist", "nonzero", "cpu"])
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("reduce", "allowed"),
    [
        (lambda each, params: (each.dense(), each.dot(params), each.sum()), 0),
        (lambda each, params: each.norm(), 1),
        (lambda each, params: each.clipped_sum(1.0), 1),
    ],
)
def test_the_engine_waits_at_most_once_for_a_reduction_however_many_layers(reduce, allowed):
    loss, params, data = task("cpu", depth=6)
    with Waits() as waits:
        reduce(fgrad.per_example_grad(loss)(params, *data), params)
    assert waits.count == allowed


def test_a_pass_of_scores_waits_twice_for_each_batch():
    loss, params, data = task("cpu", depth=6)

    def waits_at(repeats):
        longer = tuple(torch.cat([part] * repeats) for part in data)
        fitted = fgrad.influence.fit(loss, params, longer, method="dot", batch_size=6)
        with Waits() as waits:
            fitted.scores(data)
        return waits.count

    assert waits_at(3) - waits_at(2) == 2  # are the gradients finite, and are the scores


@needs_cuda
def test_files_load_onto_a_gpu(tmp_path):
    loss, params, data = task("cuda")
    fitted = fgrad.influence.fit(loss, params, data, method="ekfac")
    fitted.save(tmp_path / "fit")
    loaded = fgrad.influence.load(tmp_path / "fit", loss, params, data)
    assert_same(loaded.scores(data), fitted.scores(data).cpu(), "cuda", 1e-12)


def test_a_step_of_unrolled_waits_twice_however_many_layers():
    loss, params, data = task("cpu", depth=6)

    def waits_at(steps):
        with Waits() as waits:
            fgrad.influence.unrolled(loss, params, data, fgrad.optim.adam(1e-3), batches=[[0, 1]] * steps)
        return waits.count

    assert waits_at(3) - waits_at(2) <= 2 + 2  # the step's indices are read too, but lie on the CPU


# ---------------------------------------------------------------- a device without float64


class Remote(torch.Tensor):
    """Claims to lie on `meta`, and has its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device="meta"
        )
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        assert not is_remote or all(isinstance(t, Remote) or not t.ndim for t in tensors), "two devices"
        if kwargs.get("device") is not None:
            is_remote, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.values_, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result


class RemoteDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return Remote.__torch_dispatch__(func, types, args, kwargs)


def drawn(draw):
    apply, state, _ = fgrad.nn.make_functional(nn.Identity())
    return lambda x: apply.using(key=fgrad.random.key(5), method=lambda _, x: draw(x))(state, x)


def each_of(x):
    return fgrad.per_example_grad(lambda w, x: (x * w).sin().sum())(x[0], x)


def adam_step(x):
    adam = fgrad.optim.adam(fgrad.optim.cosine_decay_schedule(0.1, 10))
    return adam.update(x, adam.init(x), x)[0]


WITHOUT_FLOAT64 = {
    "normal": lambda x: fgrad.random.normal(fgrad.random.key(1), 7, device=x.device),
    "bernoulli": lambda x: fgrad.random.bernoulli(fgrad.random.key(1), x),
    "categorical": lambda x: fgrad.random.categorical(fgrad.random.key(1), x),
    "randn_like": drawn(torch.randn_like),
    "multinomial": drawn(lambda x: torch.cat([x.multinomial(9, True), x.multinomial(2)], 1)),
    "fills": drawn(lambda x: x.clone().exponential_() + x.clone().cauchy_() + x.clone().geometric_(0.3)),
    "mean": lambda x: each_of(x).mean(),
    "weighted sum": lambda x: each_of(x).sum([1.0, 2.0, 3.0, 4.0]),
    "solve": lambda x: inverse.solved(inverse.cholesky(x @ x.T, 0.1), x),
    "thin eigh": lambda x: kronecker._eigh(
        torch.outer(x.repeat(2, 1).flatten(), x.repeat(2, 1).flatten()), 1
    )[0],
    "adam": adam_step,
}


@pytest.mark.parametrize("name", WITHOUT_FLOAT64)
def test_a_device_without_float64_gives_the_same_values(name):
    x = torch.rand(4, 4)
    with RemoteDevice():
        found = WITHOUT_FLOAT64[name](x.to("meta"))
    torch.testing.assert_close(found.values_, WITHOUT_FLOAT64[name](x))


def test_a_stored_factor_stays_where_there_is_float64():
    with RemoteDevice():
        state = base.placed({"factor": torch.eye(2).double(), "values": torch.ones(2)}, torch.device("meta"))
    assert (state["factor"].device.type, state["values"].device.type) == ("cpu", "meta")


def test_lengths_that_moved_with_their_batch_go_back():
    def loss(x, lengths):
        return pack_padded_sequence(x, lengths, batch_first=True).data.sum()

    lengths = Remote(torch.tensor([2, 1]))
    assert fgrad.grad(loss)(torch.ones(2, 3), lengths).tolist() == [[1, 1, 0], [1, 0, 0]]


# ---------------------------------------------------------------- cuDNN


@contextlib.contextmanager
def like_cudnn():
    """A GRU has no backward in eval mode, and seeds its dropout whatever the number of layers."""

    def no_backward(_):
        raise RuntimeError("Backward needs train mode.")

    def kernel(operator, place, *args):
        dropout, train = args[place : place + 2]
        if dropout and train:
            torch.empty((), dtype=torch.int64).random_()
        output, last = operator.decompose(*args)
        if not train and output.requires_grad:
            output.register_hook(no_backward)
        return output, last

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("gru.input", lambda *args: kernel(torch.ops.aten.gru.input, 5, *args), "AutogradCPU")
        library.impl("gru.data", lambda *args: kernel(torch.ops.aten.gru.data, 6, *args), "AutogradCPU")
        yield


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("layers", "train"), [(2, False), (1, True)])
def test_recurrent_layers_have_derivatives_under_cudnn(layers, train, is_packed):
    model, x = nn.GRU(2, 3, layers, dropout=0.5).train(train), torch.randn(4, 2, 2)
    apply, params, _ = fgrad.nn.make_functional(model)

    def loss(forward, x):
        output = forward(pack_padded_sequence(x, [4, 2]) if is_packed else x)[0]
        return (output.data if is_packed else output).square().sum()

    slope, curve = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    expected = slope(lambda x: loss(model, x), x), curve(lambda x: loss(model, x), x)
    forward = lambda x: apply.using(key=fgrad.random.key(0))(params, x)  # noqa: E731
    with like_cudnn():
        assert_close(fgrad.grad(loss, 1)(forward, x), expected[0], 1e-5)
        assert_close(fgrad.grad(loss, 1)(model, x), expected[0], 1e-5)
        assert_close(fgrad.hessian(loss, 1)(forward, x), expected[1], 1e-5)


class Flattening(nn.GRU):
    def forward(self, x):
        """What `flatten_parameters` does with weights on a GPU."""
        assert len({weight.data_ptr() for weight in self._flat_weights}) == 4
        if self.flattens:
            torch._cudnn_rnn_flatten_weight(self._flat_weights, 4, 2, 3, 3, 0, 1, False, False)
        return super().forward(x)[0].square().sum()


def test_flatten_parameters_under_transforms():
    model, x = Flattening(2, 3), torch.randn(4, 2, 2)
    model.flattens = True
    apply, params, _ = fgrad.nn.make_functional(model)
    model.flattens = False
    slopes = dict(zip(params, torch.autograd.grad(model(x), list(model.parameters())), strict=True))
    found = fgrad.jvp(lambda params: apply(params, x), (params,), (slopes,))[1]
    assert_close(found, fgrad.tree.vdot(slopes, slopes), 1e-5)
    summed = fgrad.per_example_grad(apply, in_axes=1)(params, x).sum()
    assert fgrad.tree.allclose(summed, slopes, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Warning only once")
def test_kernels_that_draw_by_themselves_are_refused_in_torchscript():
    class Noisy(nn.Module):
        def forward(self, x):
            return torch.native_dropout(x, 0.5, self.training)[0]

    apply, state, _ = fgrad.nn.make_functional(torch.jit.script(Noisy()))
    keyed = apply.using(key=fgrad.random.key(0))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("native_dropout", lambda x, p, train: (x.clone(), x > 0), "CPU")  # no draw to refuse
        with pytest.raises(RuntimeError, match="TorchScript"):
            keyed(state, torch.ones(3))
    assert keyed.using(train=False)(state, torch.ones(3)).tolist() == [1, 1, 1]


def test_the_switches_of_those_kernels_exist():
    for name, switches in devices.FUSED_DRAWS.items():
        assert set(switches) <= {a.name for a in getattr(torch.ops.aten, name).default._schema.arguments}


# ---------------------------------------------------------------- half precision


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mask", [None, torch.linspace(-3, 3, 8).expand(8, 8)])
def test_spelled_out_attention_is_the_kernels_under_autocast(dtype, mask):
    query, key, value = torch.randn(3, 1, 2, 8, 32) * torch.tensor([100.0, 100, 1]).view(3, 1, 1, 1, 1)

    def attend(query):
        return F.scaled_dot_product_attention(query, key, value, mask)

    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(fgrad.vjp(attend, query)[0], attend(query), atol=0.02, rtol=0.02)


def test_spelled_out_weight_norm_sums_in_float32():
    v, g = torch.randn(3, 8).half() * 300, torch.ones(3, 1).half()
    found = fgrad.vjp(lambda v: torch._weight_norm(v, g, 0), v)[0]
    torch.testing.assert_close(found, F.normalize(v.float()).half())


# ---------------------------------------------------------------- groups, loaders and models


@pytest.mark.parametrize(
    ("config", "place"),
    [
        ("cuda:nccl", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda"),
        ("cpu:gloo,cuda:gloo", "cpu"),
        ("xpu:xccl", "xpu"),
    ],
)
def test_sums_go_where_the_backend_takes_them(config, place):
    assert group._place_of_sums(config) == place


def test_a_loader_under_another_default_device():
    loader = OrderedLoader(DataLoader(TensorDataset(torch.arange(5.0)), 2), "data", 0, None)
    with torch.device("meta"):
        assert [examples.tensors[0].tolist() for examples in loader] == [[0, 1], [2, 3], [4]]


class Processes(Dataset):
    def __init__(self, draws):
        self.draws = draws

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + (torch.rand(()).item() if self.draws else 0), os.getpid()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("draws", [False, True])
def test_persistent_workers_stay_and_give_the_same_pass_again(draws):
    given = DataLoader(Processes(draws), 2, num_workers=1, persistent_workers=True)
    loader = OrderedLoader(given, "data", 0, None)

    def read(batches):
        return [torch.cat(column).tolist() for column in zip(*(b.tensors for b in batches), strict=True)]

    first, second = read(loader), read(loader)
    assert first == second  # with the same process
    assert read(loader.read([[3, 0]])) == [[first[0][3], first[0][0]], first[1][:2]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_passes_at_once_do_not_share_persistent_workers():
    given = DataLoader(TensorDataset(torch.arange(4)), 2, num_workers=1, persistent_workers=True)
    loader = OrderedLoader(given, "data", 0, None)
    list(loader)
    pairs = [[batch.tensors[0].tolist() for batch in pair] for pair in zip(loader, loader, strict=True)]
    assert pairs == [[[0, 1]] * 2, [[2, 3]] * 2]


def test_an_offloaded_model_is_refused_by_name(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    accelerate.disk_offload(model[1], tmp_path, torch.device("cpu"))
    with pytest.raises(ValueError, match='offloaded the weights of the submodule "1"'):
        fgrad.nn.make_functional(model)
