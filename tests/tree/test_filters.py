import re

import pytest
import torch
from torch import nn

from fgrad.tree import Selection, SelectionError, select
from fgrad.tree.filters import resolve

STATE = {
    "layers.1.weight": torch.ones(2, 2),
    "layers.1.bias": torch.ones(2),
    "layers.10.weight": torch.ones(2, 2),
    "head.weight": torch.ones(1, 2),
    "head.bias": torch.ones(1),
    "gain[0]": torch.ones(()),
}
NAMES = list(STATE)


@pytest.mark.parametrize(
    ("spec", "positions"),
    [
        ("layers.1", [0, 1]),
        ("layers.*.weight", [0, 2]),
        ("layers.1?", [2]),
        ("layers.[0-3]", [0, 1]),
        ("layers.[!0][0]", [2]),
        ("*.bias", [4]),
        ("**.bias", [1, 4]),
        ("**.head.**", [3, 4]),
        ("gain[0]", [5]),
        ("", [0, 1, 2, 3, 4, 5]),
        ([], []),
        (["head", ["layers.10"]], [2, 3, 4]),
        ({"head"}, [3, 4]),
        (lambda name, leaf: leaf.ndim == 1, [1, 4]),
        (STATE["head.bias"], [4]),
        (select("layers") & "**.weight", [0, 2]),
        ("layers" - select("**.weight"), [1]),
        (["head", "layers.1"] & ~select("**.bias"), [0, 3]),
        ("head.bias" | select("layers.10"), [2, 4]),
        (select("head") - [], [3, 4]),
        (~select(), [0, 1, 2, 3, 4, 5]),
        (Selection({"head.bias": (1,), "layers": (1,), "elsewhere": (1,)}), [4]),
        (Selection({}), []),
    ],
)
def test_what_a_filter_matches(spec, positions):
    assert resolve(spec, STATE) == [NAMES[i] for i in positions]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bias", '"bias" matches nothing in this model. Did you mean "**.bias" (2 tensors)?'),
        (["layers", "haed"], '"haed" matches nothing in this model. Did you mean "head"?'),
        (~select("layers.*.wieght"), 'Did you mean "layers.*.weight"?'),
        ("wieght", 'Did you mean "**.weight"?'),
        ("xyz", 'It holds "layers.1.weight"'),
        ("[z-a]", "matches nothing"),
        (select("head") & "layers", "no leaf in common"),
        (select("head.bias") - "head", "the right covers the left"),
        (~select("**"), "excludes every leaf"),
        (lambda name, leaf: False, "The predicate <lambda> matches nothing"),
        (torch.ones(1), "belongs to another model"),
        (Selection({"fc.bias": (1,)}), "another model"),
        (nn.Linear, "apply.select"),
        ((nn.Linear, nn.Conv2d), "apply.select"),
        (nn.Sequential(nn.ReLU()), "apply.select"),
    ],
)
def test_a_part_that_matches_nothing(spec, message):
    with pytest.raises(SelectionError, match=re.escape(message)):
        resolve(spec, STATE, where="this model")


@pytest.mark.parametrize("spec", [None, 3, int, {"head": True}])
def test_what_is_not_a_filter(spec):
    with pytest.raises(TypeError, match="as a filter"):
        select(spec)


def test_a_failing_predicate_is_explained():
    with pytest.raises(TypeError, match=r"f\(name, leaf\)"):
        resolve(lambda leaf: True, STATE)


@pytest.mark.parametrize("spec", ["out", "o*.w", lambda name, _: name == "out.w", Selection({"out.w": ()})])
def test_aliases(spec):
    leaves, aliases = {"embed.w": 1, "bias": 2}, {"out.w": "embed.w", "other": "absent"}
    assert resolve(spec, leaves, aliases=aliases) == ["embed.w"]
    assert resolve(~select(spec), leaves, aliases=aliases) == ["bias"]


def test_lookup_resolves_modules_and_falls_back_to_identity():
    module, types = nn.ReLU(), (nn.Linear, nn.Conv2d)
    known = {id(module): ["head.bias", "layers.1.bias"], id(types): ["head.weight", "absent"]}

    def lookup(target):
        return known.get(id(target))

    assert resolve(module, STATE, lookup=lookup) == ["layers.1.bias", "head.bias"]
    assert resolve([types, STATE["gain[0]"]], STATE, lookup=lookup) == ["head.weight", "gain[0]"]
    for stranger in (nn.ReLU(), nn.LSTM):
        with pytest.raises(SelectionError, match="matches nothing"):
            resolve(stranger, STATE, lookup=lookup)


def test_filters_print_and_compare():
    weight = torch.ones(2)
    assert select("a", "b") == select(["b", "a"]) == select("a") | "b"
    assert select(weight) == select(weight) != select(weight.clone())
    assert len({select("a") - "b", "a" - select("b"), select("b") - "a", select("a") & "b"}) == 3
    assert (
        repr(~(select("a", nn.Linear) & weight)) == '~(select("a", Linear) & select(<tensor of shape (2,)>))'
    )


def test_a_long_selection_prints_briefly():
    selection = Selection({f"layers.{i}.weight": torch.Size([10, 10]) for i in range(300)})
    lines = repr(selection).splitlines()
    assert (len(selection), next(iter(selection)), "layers" in selection) == (300, "layers.0.weight", False)
    assert lines[0] == "Selection of 300 tensors, 30,000 values"
    assert lines[2:] == ["layers.{0..299}.weight  (10, 10)  100"]
    assert "\n" not in repr(selection - "layers.0")
