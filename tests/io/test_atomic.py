"""Windows refuses to replace a file that somebody has open."""

import os

import pytest
import torch

import fgrad
from fgrad.io import atomic


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_write_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch, refusals):
    path, replace, attempts = tmp_path / "tree", os.replace, []
    fgrad.save(path, torch.zeros(()))

    def busy(new, target):
        attempts.append(target)
        if len(attempts) <= refusals:
            raise PermissionError(13, "Access is denied")
        replace(new, target)

    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(atomic, "PAUSES", (0, 0, 0))
    if refusals == 2:
        fgrad.save(path, torch.ones(()))
    else:
        with pytest.raises(fgrad.StorageError, match="Access is denied"):
            fgrad.save(path, torch.ones(()))
    assert fgrad.load(path) == (refusals == 2)
    assert os.listdir(tmp_path) == ["tree"]
