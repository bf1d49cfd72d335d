import argparse
import gc
import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fgrad
from fgrad.nn import make_functional


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return self.head(self.body(self.embed(x))) * self.scale


def state_of(model):
    return fgrad.merge(*make_functional(model)[1:])


def same(parts, model):
    return fgrad.tree.allclose(fgrad.merge(*parts), state_of(model), rtol=0, atol=0)


def without(state_dict, *names):
    return {name: tensor.clone() for name, tensor in state_dict.items() if name not in names}


@pytest.fixture
def trained():
    model = Tied()
    model(torch.arange(4))
    return model


@pytest.fixture
def apply():
    return make_functional(Tied(), trainable="body.0")[0]


def inner(wrap):
    def wrapped(model):
        model.body = wrap(model.body)
        return model

    return wrapped


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "parallel": nn.DataParallel,
    "both": lambda model: nn.DataParallel(inner(compiled)(model)),
    "inner": inner(nn.DataParallel),
}


@pytest.mark.parametrize("saved", WRAPS)
@pytest.mark.parametrize("loaded", WRAPS)
def test_wrappers_on_either_side_and_back(trained, saved, loaded):
    expected, fresh = trained.state_dict(), Tied()
    model = WRAPS[loaded](fresh)
    apply = make_functional(model)[0]
    state = fgrad.merge(*apply.from_state_dict(WRAPS[saved](trained).state_dict()))
    model.load_state_dict(apply.to_state_dict(state), strict=True)
    torch.testing.assert_close(list(fresh.state_dict().values()), list(expected.values()), rtol=0, atol=0)


def test_a_layer_that_is_itself_called_module():
    def make():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    trained, apply = make(), make_functional(make())[0]
    assert same(apply.from_state_dict(trained.state_dict()), trained)
    assert same(apply.from_state_dict(nn.DataParallel(trained).state_dict()), trained)


def test_the_split_is_that_of_the_conversion_and_the_tensors_are_copies(apply, trained):
    gc.collect()  # the converted model is gone, and with it the buffer that no checkpoint has
    params, frozen = apply.using(train=False).from_state_dict(trained.state_dict(keep_vars=True))
    assert (list(params), frozen["scale"].item()) == (["body.0.weight", "body.0.bias"], 2)
    params["body.0.bias"].zero_()
    assert trained.body[0].bias.any()


def test_dtype_and_device_are_the_models(trained):
    params, frozen = make_functional(Tied().double())[0].from_state_dict(trained.state_dict())
    assert (params["head.bias"].dtype, frozen["body.1.num_batches_tracked"].dtype) == (
        torch.double,
        torch.long,
    )


def test_a_model_on_the_meta_device(trained):
    with torch.device("meta"):
        model = Tied()
    apply = make_functional(model)[0]
    with pytest.raises(ValueError, match=r'lacks "scale".*fallback='):
        apply.from_state_dict(trained.state_dict())
    fallback = {"scale": torch.tensor(2.0)}
    assert same(apply.from_state_dict(trained.state_dict(), fallback=fallback), trained)


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_either_tied_name_may_be_left_out(apply, trained, name):
    assert same(apply.from_state_dict(without(trained.state_dict(), name)), trained)


def test_tied_names_must_agree(apply, trained):
    trained.embed.weight.data[0, 0] = torch.nan
    stored = without(trained.state_dict())
    assert apply.from_state_dict(stored)[1]["embed.weight"].isnan().sum() == 1
    stored["head.weight"][1, 1] += 1e-6
    with pytest.raises(ValueError, match=r'different values at "embed.weight", "head.weight"'):
        apply.from_state_dict(stored)


def test_batch_norm_of_old_checkpoints(apply, trained):
    _, frozen = apply.from_state_dict(without(trained.state_dict(), "body.1.num_batches_tracked"))
    assert frozen["body.1.num_batches_tracked"] == 0


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_a_training_checkpoint(apply, trained, key):
    stored = {key: trained.state_dict(), "epoch": 3, "optimizer": {"state": {0: torch.ones(1)}}}
    assert same(apply.from_state_dict(stored), trained)


def test_prefix(apply, trained):
    lightning = {"state_dict": nn.ModuleDict({"net": trained, "other": nn.Linear(1, 1)}).state_dict()}
    for stored in (lightning, {"net": trained.state_dict(), "epoch": 1}):
        with pytest.raises(ValueError, match='prefix="net"'):
            apply.from_state_dict(stored)
        assert same(apply.from_state_dict(stored, prefix="net"), trained)
    with pytest.raises(ValueError, match='nothing under the prefix "ema"'):
        apply.from_state_dict(lightning, prefix="ema")


def test_fallback(apply, trained):
    params, frozen = apply.from_state_dict({"body.0.bias": torch.ones(3)}, fallback=state_of(trained))
    assert params["body.0.bias"].tolist() == [1, 1, 1]
    assert torch.equal(frozen["head.bias"], trained.head.bias)


@pytest.mark.parametrize(
    ("drop", "add", "message"),
    [
        ("head.bias", {}, 'lacks "head.bias"'),
        ("head.bias", {"haed.bias": torch.ones(5)}, 'unknown "haed.bias". Did you mean "head.bias"'),
        ("", {"other": torch.ones(1)}, 'unknown "other"'),
        ("", {"head.bias": torch.ones(4)}, r'shape \(4,\) at "head.bias", where the model needs \(5,\)'),
        ("", {"head.bias": 1}, 'an int at "head.bias"'),
    ],
)
def test_wrong_names_and_shapes(apply, trained, drop, add, message):
    with pytest.raises(ValueError, match=message):
        apply.from_state_dict(without(trained.state_dict(), drop) | add)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls, "name": "counting"}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_is_reported_where_it_differs():
    trained, model = Counting(2, 2), Counting(2, 2)
    apply = make_functional(model)[0]
    parts = apply.from_state_dict(trained.state_dict())
    model.load_state_dict(apply.to_state_dict(fgrad.merge(*parts)))
    assert same(parts, model)
    trained.calls = 5
    with pytest.warns(fgrad.FgradWarning, match="extra state that differs"):
        assert same(apply.from_state_dict(trained.state_dict()), trained)


WRITERS = {
    "safetensors": lambda model, path: save_file(without(model.state_dict()), path),
    "torch": lambda model, path: torch.save({"model": model.state_dict()}, path),
    "old torch": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "fgrad": lambda model, path: fgrad.save(path, make_functional(model)[1:]),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_files(apply, trained, tmp_path, writer):
    path = tmp_path / "weights.pt"
    WRITERS[writer](trained, path)
    parts, data = apply.from_state_dict(str(path)), path.read_bytes()
    assert same(apply.from_state_dict(tmp_path), trained)
    for length in (len(data) - 30, len(data) // 2, 20, 0):
        path.write_bytes(data[:length])
        with pytest.raises(fgrad.StorageError, match=r"weights\.pt"):
            apply.from_state_dict(path)
    assert same(parts, trained)


def test_pickled_objects_are_refused(apply, trained, tmp_path):
    torch.save({"model": trained.state_dict(), "args": argparse.Namespace()}, tmp_path / "run.pt")
    with pytest.raises(fgrad.StorageError, match=r"run\.pt holds a pickled argparse\.Namespace"):
        apply.from_state_dict(tmp_path / "run.pt")


@pytest.fixture
def index(trained, tmp_path):
    stored, folder = without(trained.state_dict()), tmp_path / "model"
    shards = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(stored)}
    folder.mkdir()
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder / "model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(apply, trained, index, encoding):
    index.write_text(index.read_text(), encoding)
    assert same(apply.from_state_dict(index), trained)
    assert same(apply.from_state_dict(index.parent), trained)


@pytest.mark.parametrize(
    ("name", "message"), [("part-1.safetensors", 'missing.*"part-1'), ("model.*", "without their index")]
)
def test_a_missing_file_is_named(apply, index, name, message):
    next(index.parent.glob(name)).unlink()
    with pytest.raises(fgrad.StorageError, match=message):
        apply.from_state_dict(index.parent)


@pytest.mark.parametrize("shard", ["../part", "..\\part", "{folder}/part", "C:part", "..", "", "a\0b", 1])
def test_shards_stay_in_the_folder(apply, index, tmp_path, shard):
    (index.parent / "part-1.safetensors").rename(tmp_path / "part")
    name = json.dumps(shard.format(folder=tmp_path) if isinstance(shard, str) else shard)
    index.write_text(index.read_text().replace('"part-1.safetensors"', name))
    with pytest.raises(fgrad.StorageError, match="no file name in its folder"):
        apply.from_state_dict(index)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"weight_map": {"x": "part-0.safetensors"}}', "[" * 200_000], ids=len
)
def test_a_wrong_index(apply, index, text):
    index.write_text(text)
    with pytest.raises(fgrad.StorageError, match=re.escape(index.name)):
        apply.from_state_dict(index)


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_hugging_face_there_and_back(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes)
    trained, model = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    trained.save_pretrained(tmp_path / "in", max_shard_size=shard_size)
    apply = make_functional(model)[0]
    parts = apply.from_state_dict(tmp_path / "in")
    assert same(parts, trained)
    model.load_state_dict(apply.to_state_dict(fgrad.merge(*parts)), strict=True)
    apply.to_module(fgrad.merge(*parts)).save_pretrained(tmp_path / "out")
    assert same(parts, transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize("adapter", ["default", "other"])
def test_a_folder_of_peft_fills_its_own_adapter(tmp_path, adapter):
    peft = pytest.importorskip("peft")

    def config():
        return peft.LoraConfig(r=2, target_modules=["0", "1"], modules_to_save=["2"], use_dora=True)

    model = peft.get_peft_model(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 2)), config())
    model.add_adapter("other", config())
    model.save_pretrained(tmp_path)
    apply, params, frozen = fgrad.nn.make_functional(model)
    state = params | frozen
    folder = tmp_path if adapter == "default" else tmp_path / adapter
    loaded = fgrad.merge(*apply.from_state_dict(folder, fallback=fgrad.tree.map(lambda t: t + 9, state)))
    filled = {name for name in state if torch.equal(loaded[name], state[name])}
    assert filled == {name for name in state if adapter in name.split(".")}
