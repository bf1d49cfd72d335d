"""The results of `top_k` beside their texts."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad.influence import TopK
from tests.influence.language import tokenizer

pandas = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")

TOP = TopK(torch.tensor([[2.0, -1.0], [0.5, 0.25]]), torch.tensor([[2, 0], [1, 2]]))
TEXTS = ["the sky", "grass is green", "<b> $"]
LISTS = [[1, 2], [5, 3, 6], [7, 8]]
IDS = torch.tensor([[1, 2, 0], [5, 3, 6], [7, 8, 0]])


@pytest.mark.parametrize(
    "texts",
    [
        TEXTS,
        tuple(TEXTS),
        np.array(TEXTS),
        pandas.Series(TEXTS, index=[2, 1, 0]),
        datasets.Dataset.from_dict({"text": TEXTS})["text"],
        datasets.Dataset.from_dict({"label": [0, 1, 2], "input_ids": LISTS}),
        LISTS,
        IDS,
        IDS.numpy(),
        (IDS, torch.ones(3)),
        {"attention_mask": IDS.ne(0).long(), "input_ids": IDS.where(IDS != 0, 4)},
        DataLoader(TensorDataset(torch.ones(3), IDS), shuffle=True),
    ],
    ids=lambda texts: type(texts).__name__,
)
def test_texts_come_from_any_form(texts):
    frame = TOP.table(texts, queries=["a", "b"], tokenizer=tokenizer(), year=torch.arange(3)).to_pandas()
    assert frame.to_dict("list") == {
        "query": [0, 0, 1, 1],
        "query_text": ["a", "a", "b", "b"],
        "rank": [1, 2, 1, 2],
        "index": [2, 0, 1, 2],
        "score": [2.0, -1.0, 0.5, 0.25],
        "year": [2, 0, 1, 2],
        "text": [TEXTS[n] for n in (2, 0, 1, 2)],
    }


@pytest.mark.parametrize(
    "query", ["the sky", [1, 2], IDS[0], IDS[:1], {"input_ids": [1, 2], "label": 0}, [{"input_ids": [1, 2]}]]
)
def test_one_query_may_be_a_row(query):
    table = TopK(TOP.values[:1], TOP.indices[:1]).table(queries=query, tokenizer=tokenizer())
    assert repr(table).startswith("query 0: the sky\n")


def test_texts_stay_text():
    table = TOP.table(["<script>", "a\nb\x1b", "&"], queries=["<i>", "b"], **{"<u>": "abc"})
    assert not any(tag in table._repr_html_() for tag in ("<script>", "<i>", "<u>"))
    assert "&lt;script&gt;" in table._repr_html_()
    assert r"a\nb\x1b" in repr(table)


def test_many_long_results_fit_on_a_screen():
    top = TopK(torch.randn(100, 10), torch.randint(3, (100, 10)))
    table = top.table(["start " + "x" * 1000 + " end"] * 3, queries=["y" * 1000] * 100)
    for lines in (repr(top).splitlines(), repr(table).splitlines()):
        assert len(lines) <= 41
        assert max(map(len, lines)) <= 110
    assert f"#{top.indices[99, 0]} " in top._repr_html_()
    assert "97 more" in repr(table)
    assert repr(table[99]).startswith("query 99")
    assert repr(table[99]).endswith(" end")
    assert table[98:].to_pandas()["text"].str.len().tolist() == [1010] * 20
    assert repr(fgrad.tree.map(lambda part: part.ndim, top)) == "TopK(values=2, indices=2)"


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "texts has 2 entries", {"texts": TEXTS[:2]}),
        (ValueError, "queries has 3 entries", {"queries": TEXTS}),
        (TypeError, "Pass tokenizer=", {"texts": IDS}),
        (TypeError, "an entry for each example", {"texts": iter(TEXTS)}),
        (TypeError, "decode", {"texts": IDS, "tokenizer": "gpt2"}),
        (TypeError, "of its own", {"score": [1, 2, 3]}),
    ],
)
def test_bad_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        TOP.table(**arguments)


def test_texts_by_index_and_in_a_column_of_that_name():
    pandas = pytest.importorskip("pandas")
    rows = [{"input_ids": ids, "text": text} for ids, text in zip(LISTS, TEXTS, strict=True)]
    frame = pandas.DataFrame(rows, index=[7, 8, 9])
    tables = [TOP.table(texts) for texts in (dict(enumerate(TEXTS)), rows, frame)]
    for table in *tables, TOP.table(frame[["input_ids"]], tokenizer=tokenizer()):
        assert table.to_pandas()["text"].tolist() == [TEXTS[n] for n in (2, 0, 1, 2)]
