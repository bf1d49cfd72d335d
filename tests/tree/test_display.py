import torch

from fgrad import tree
from fgrad.tree.display import Table, suggest


def test_table_aligns_and_elides():
    rows = [[str(10**i), "x"] for i in range(5)]
    assert repr(Table("", ["n", "v"], rows, limit=3)) == "n      v\n1      x\n10     x\n... 2 more\n10000  x"
    assert repr(Table("title", ["n", "v"], [], "footer")) == "title\nfooter"


def test_suggest():
    assert suggest("haed", ["body", "head"]) == ' Did you mean "head"?'
    assert suggest("xyz", ["body", "head"]) == ""


def test_summary_stays_short_and_keeps_the_order_of_layers():
    state = {f"layer_{i}": torch.ones(10, 10) for i in range(300)} | {"activation": "relu"}
    lines = repr(tree.summary(state)).splitlines()
    assert len(lines) == 23
    assert lines[3].split() == ["layer_2", "(10,", "10)", "float32", "cpu", "100"]
    assert lines[-2].split() == ["activation", "str"]
    assert lines[-1] == "300 tensors, 30,000 values, 120.0 kB"


def test_repeated_blocks_fold_and_the_odd_one_stays():
    state = {
        f"h.{block}.{name}": torch.ones(3 if block == 7 and name == "norm" else 2)
        for block in range(12)
        for name in ["norm", *(f"experts.{n}.w" for n in range(4)), *["gate"] * (block % 2)]
    }
    summary = tree.summary(state)
    names = ["h.{0..6,8..11}.norm", "h.{0..11}.experts.{0..3}.w", "h.{1..11..2}.gate", "h.7.norm"]
    assert [line.split()[0] for line in summary.splitlines()[1:-1]] == names
    assert summary.endswith("66 tensors, 133 values, 532 B")
    assert all(name in summary._repr_html_() for name in names)
    assert len(tree.summary(state, limit=66).splitlines()) == 68
