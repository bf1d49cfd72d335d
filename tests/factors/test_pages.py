"""The memory of large results is used again, but never while anything can still read it."""

import gc
import pickle
import sys

import pytest
import torch

import fgrad
from fgrad._factors import pages

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, torch allocates")


def dense(value, size=2):
    """Of just over `pages.LARGE` bytes, all equal to `value`."""
    x = torch.full((size, pages.LARGE // 8 + 1), float(value))
    return fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(x.shape[1]), x).dense()


HOLDERS = {
    "the tensor": (lambda g: g, lambda kept: kept),
    "a view": (lambda g: g[1, 5:9], lambda kept: kept),
    "an array": (lambda g: g.numpy()[1], torch.from_numpy),
    "the storage": (lambda g: g.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    "a capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "a graph": (
        lambda g: (w := torch.ones(1, requires_grad=True), (w * g).mean()),
        lambda kept: torch.autograd.grad(kept[1], kept[0])[0],
    ),
    "a pickle": (pickle.dumps, pickle.loads),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_is_held_stays(holder):
    keep, read = HOLDERS[holder]
    kept = keep(dense(1))
    gc.collect()
    for value in (2, 3):
        assert (dense(value) == value).all()
    assert (read(kept) - 1).abs().max() < 1e-4


@on_linux
def test_idle_memory_is_reused_or_dropped(monkeypatch):
    monkeypatch.delattr(pages.mmap, "MADV_FREE", raising=False)  # as in conda's Python
    dense(1, size=5)
    [[block]] = pages._idle.values()
    result = dense(2, size=5)
    assert torch.frombuffer(block, dtype=torch.uint8).data_ptr() == result.data_ptr()
    del result
    other = dense(3, size=7)
    assert not pages._idle
    assert (other == 3).all()


@on_linux
def test_nothing_is_kept_that_the_kernel_cannot_take_back(monkeypatch):
    monkeypatch.setattr(pages, "_MADV_FREE", -1)
    assert (dense(1, size=9) == 1).all()
    assert not pages._idle
