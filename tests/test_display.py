"""What a notebook shows is short, and users' text stays text."""

from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad

HOSTILE = '<script>alert("&")</script> $x^$\n'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def shown():
    """Of a model with 300 tensors."""
    layers = {HOSTILE: nn.Linear(2, 2)} | {f"layer{n}": nn.Linear(2, 2) for n in range(149)}
    apply, params, _ = fgrad.nn.make_functional(type("<b>Net", (nn.ModuleDict,), {})(layers))
    run = apply.using(method=lambda model, x: sum(layer(x) for layer in model.values()))
    data = torch.eye(2), torch.arange(2)

    def loss(params, x, y):
        return F.cross_entropy(run(params, x) / 150, y)

    fitted = fgrad.influence.fit(
        loss, params, data, method="ekfac", curvature="empirical_fisher", damping=1.0
    )
    return {
        "apply": apply,
        "selection": apply.select(nn.Linear),
        "summary": fgrad.tree.summary(params),
        "gradients": fgrad.per_example_grad(loss)(params, *data),
        "report": fgrad.check(loss, params, *data),
        "fitted": fitted,
    }


@pytest.mark.parametrize("name", ["apply", "selection", "summary", "gradients", "report", "fitted"])
def test_tables_are_short_and_escaped(shown, name):
    text, page = repr(shown[name]), Page(shown[name]._repr_html_())
    assert 10 < len(text.splitlines()) <= 25
    assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
    assert HOSTILE.replace("\n", "\\n") in page.text
    assert "".join(page.text.split()) == "".join(text.split())


def test_a_long_report_starts_with_what_needs_a_look():
    params = {f"w{n:02}": torch.ones(1) for n in range(40)}
    report = fgrad.check(
        lambda p, x: (x * sum(t for n, t in p.items() if n != "w20")).sum(), params, torch.ones(2)
    )
    assert repr(report).partition("difference  why\n")[2].startswith("w20")


def test_top_examples_shows_each_image_with_its_score():
    images = torch.arange(5.0)[:, None, None, None] * torch.eye(4).expand(5, 3, 4, 4)
    images[3, :, 0, 1] = 3
    top = torch.tensor([[0.5, -0.25]]), torch.tensor([[3, 1]])
    dataset = torch.utils.data.TensorDataset(images, torch.arange(5))
    figure = fgrad.plot.top_examples(
        dataset, top, queries=images[:1], labels=[HOSTILE] * 5, query_labels=torch.tensor([7])
    )
    assert [axes.get_title() for axes in figure.axes] == ["query 0", "+0.5", "-0.25"]
    assert [axes.get_xlabel()[:4] for axes in figure.axes] == ["7", "#3: ", "#1: "]
    assert [axes.images[0].get_array()[0, 1, 0] for axes in figure.axes] == [0, 1, 0]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_by_layer_keeps_the_largest_and_loses_nothing():
    parts = {HOSTILE: torch.tensor([9.0, -4.0])} | {f"layer{n}": torch.tensor([n / 100]) for n in range(299)}
    figure = fgrad.plot.by_layer(parts, limit=4)
    [axes] = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()][1:] == [
        "layer297",
        "layer298",
        "297 others",
    ]
    widths = [bar.get_width() for bar in axes.patches]
    assert (widths[0], widths[4], sum(widths)) == pytest.approx((9, -4, 5 + 299 * 298 / 200))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_by_step_ends_each_line_at_the_score_of_a_real_run():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[0.0], [1.0], [5.0]])
    optimizer, _ = torch.optim.SGD(model.parameters(), 0.1), nn.init.zeros_(model.weight)

    def loss(model, x):
        return (model.weight - x).square().mean()

    loader = torch.utils.data.DataLoader(x, batch_size=2)
    run = fgrad.influence.record(model, optimizer, loader, loss, progress=False)
    for _ in range(3):
        for batch in run.loader:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    query = torch.tensor([[5.5]])
    for scores, unit, end in [
        (run.scores_by_step(query), "step", 6),
        (run.scores_by_epoch(query), "epoch", 3),
    ]:
        [axes] = fgrad.plot.by_step(scores[0], unit=unit).axes
        assert (axes.get_xlabel(), axes.get_xlim()) == (unit, (0, end))
        for line, score in zip(axes.lines, run.scores(query)[0].tolist(), strict=False):
            assert line.get_xydata()[[0, -1]].flatten().tolist() == pytest.approx(
                [0, 0, end, score], abs=1e-5
            )


def test_by_step_shows_any_label_as_text():
    figure = fgrad.plot.by_step([[1, 2, 3, 4]], labels=[HOSTILE, "_private", "long " * 99, torch.tensor(7)])
    hostile, private, long, number = (text.get_text() for text in figure.legends[0].get_texts())
    assert "$x^$" in hostile
    assert (private, number) == ("_private", "7")
    assert (len(long), long[-1]) == (50, "…")
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_by_step_adds_up_many_examples_by_sign():
    figure = fgrad.plot.by_step(torch.tensor([[1.0, -2.0], [0.0, 3.0]]).repeat(1, 6))
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    sums = [patch.get_data().values.tolist() for patch in figure.axes[0].patches]
    assert dict(zip(names, sums, strict=True)) == {"positive": [6, 18], "negative": [-12, 0]}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_tokens_wrap_and_share_one_scale():
    figure = fgrad.plot.tokens(
        [["aaaa", "bb", "cccc"], [HOSTILE]], torch.tensor([[1.0, 0, -4], [2, 0, 0]]), width=8
    )
    [axes] = figure.axes
    assert [text.get_position()[0] for text in axes.texts] == [0, 4, 0, 0]
    assert [bar.get_alpha() / 0.75 for bar in axes.patches] == [0.25, 1, 0.5]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_bad_pictures():
    top = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.long)
    for message, draw in {
        "Reshape it": lambda: fgrad.plot.top_examples(torch.ones(2, 784), top),
        "one for each row": lambda: fgrad.plot.top_examples(
            torch.ones(2, 4, 4), top, queries=torch.ones(2, 4, 4)
        ),
        "token t": lambda: fgrad.plot.tokens([["a", "b"]], [[1.0]]),
        "Pick one query": lambda: fgrad.plot.by_step(torch.ones(1, 4, 2)),
        r"has \(4, 0\)": lambda: fgrad.plot.by_step(torch.ones(4, 0)),
        "2 columns, but labels has 4": lambda: fgrad.plot.by_step(torch.ones(4, 2), labels="abcd"),
        "leave out labels": lambda: fgrad.plot.by_step(torch.ones(4, 11), labels=range(11)),
        "scores holds NaN": lambda: fgrad.plot.by_step([[torch.inf]]),
        "NaN": lambda: fgrad.plot.by_layer({"a": torch.tensor([torch.nan])}),
    }.items():
        with pytest.raises(ValueError, match=message):
            draw()


def test_a_deep_model_fits_on_a_screen():
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(30)))
    apply, params, _ = fgrad.nn.make_functional(model)
    problem = lambda p, x: apply(p, x).square().mean(), params, torch.randn(3, 2)
    shown = [
        apply,
        fgrad.per_example_grad(problem[0])(*problem[1:]),
        fgrad.curvature.empirical_fisher(*problem).kfac(),
        fgrad.influence.fit(*problem, method="ekfac", curvature="empirical_fisher", damping=1.0),
    ]
    for value in shown:
        assert len(repr(value).splitlines()) <= 8
        assert "{0..29}.0.weight" in repr(value)
        assert "{0..29}.0.bias" in value._repr_html_()
