"""Pictures of influence scores. They need matplotlib, which the `plot` extra installs.

Each function returns a matplotlib `Figure`, which shows as the last value of a notebook cell and has
`savefig`. It is not registered with pyplot, and it follows matplotlib's style, such as `"dark_background"`.

- Which examples mattered: `top_examples` for images, and `tokens` for texts.
- Where and when they acted: `by_layer` and `by_step`.
"""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fgrad.tree.core import describe
from fgrad.tree.display import counted, printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["by_layer", "by_step", "tokens", "top_examples"]

# For positive and negative scores. Both can be told apart without seeing red and green.
_HELPS, _HARMS = "#2b7bd6", "#e8702a"
_FONT_SIZE = 9.56  # a monospace character is then 8 whole pixels wide, so hinting does not shift it
_MOST_LINES = 10  # as many as matplotlib has colours
_LABEL_LENGTH = 50


def top_examples(
    images: Any,
    top: tuple[Tensor, Tensor],
    *,
    queries: Any = None,
    labels: Any = None,
    query_labels: Any = None,
) -> Figure:
    """Draw a row of training images for each query, with their scores.

    An image is `(H, W)`, or has 1, 3 or 4 channels first or last. Each is scaled to its own range.

    >>> top = torch.tensor([[0.5, -0.2]]), torch.tensor([[3, 1]])
    >>> len(fgrad.plot.top_examples(torch.rand(4, 8, 8), top, labels="abcd").axes)
    2

    Args:
        images: The training images, as anything that an int indexes, such as a tensor or a `Dataset` whose
            items start with the image.
        top: The `(values, indices)` that `top_k` returns.
        queries: An image for each query, to draw at the start of its row.
        labels: A label for each training example.
        query_labels: A label for each query.

    Returns:
        A matplotlib `Figure`.
    """
    if not (isinstance(top, (tuple, list)) and len(top) == 2):
        raise TypeError(f"top is the (values, indices) that top_k returns, but got {describe(top)}.")
    values, indices = (_array(part, "top") for part in top)
    if values.ndim != 2 or values.shape != indices.shape or not values.size:
        raise ValueError(
            f"top needs two tensors of shape (Q, k), but has {values.shape} and {indices.shape}."
        )
    for name, given in (("queries", queries), ("query_labels", query_labels)):
        if given is not None and len(given) != len(values):
            raise ValueError(
                f"top has {len(values)} rows, but {name} has {len(given)}. Give one for each row."
            )
    offset = int(queries is not None)
    figure = _figure(1.05 * (values.shape[1] + offset), 1.4 * len(values))
    figure.set_layout_engine("constrained", hspace=0.08)
    grid = figure.subplots(len(values), values.shape[1] + offset, squeeze=False)
    for row, cells in enumerate(grid):
        if queries is not None:
            _show(cells[0], queries[row], f"query {row}", _label(query_labels, row), None)
        for axes, value, index in zip(cells[offset:], values[row], map(int, indices[row]), strict=True):
            caption = f"#{index}" + ("" if labels is None else f": {_label(labels, index)}")
            _show(axes, images[index], f"{value:+.2g}", caption, _HELPS if value >= 0 else _HARMS)
    return figure


def by_layer(parts: Mapping[str, Any], *, limit: int = 20) -> Figure:
    """Draw a bar for each layer or group, with the sums of its positive and of its negative scores.

    Where both signs occur, a mark shows the net sum. Index the scores first to see one query or one example.

    >>> parts = {"body": torch.tensor([0.5, -0.1]), "head": torch.tensor([2.0, 1.0])}
    >>> [label.get_text() for label in fgrad.plot.by_layer(parts).axes[0].get_yticklabels()]
    ['body', 'head']

    Args:
        parts: A mapping from names to scores, as `scores_by` returns it.
        limit: The most bars to draw. Beyond it, the smallest are added up in one bar.

    Returns:
        A matplotlib `Figure`.
    """
    if not isinstance(parts, Mapping) or not parts:
        raise TypeError(f"parts maps names to scores, as scores_by returns them, but is {describe(parts)}.")
    names = [printable(str(name)) or "(root)" for name in parts]
    arrays = [_array(scores, f'"{name}"') for name, scores in parts.items()]
    sums = np.array([(scores.clip(min=0).sum(), scores.clip(max=0).sum()) for scores in arrays])
    if len(names) > limit:
        order = np.argsort(sums[:, 1] - sums[:, 0], kind="stable")
        kept, rest = np.sort(order[: limit - 1]), order[limit - 1 :]
        names = [*(names[n] for n in kept), f"{len(rest)} others"]
        sums = np.concatenate([sums[kept], sums[rest].sum(0, keepdims=True)])
    figure = _figure(5 + 0.07 * max(map(len, names)), 1 + 0.26 * len(names))
    axes = figure.subplots()
    for column, (color, label) in enumerate([(_HELPS, "positive"), (_HARMS, "negative")]):
        if sums[:, column].any():
            axes.barh(range(len(names)), sums[:, column], color=color, label=label)
    if sums.any(0).all():  # many small scores can make long bars that cancel
        ink = axes.xaxis.label.get_color()
        axes.plot(sums.sum(1), range(len(names)), "D", color=ink, markersize=4, label="net")
    axes.set_yticks(range(len(names)), names, parse_math=False, usetex=False)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="sum of scores")
    axes.axvline(0, color="gray", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=_FONT_SIZE, left=False)
    if sums.any(0).all():
        figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=_FONT_SIZE)
    return figure


def by_step(scores: Any, *, labels: Any = None, unit: str = "step") -> Figure:
    """Draw when training examples acted during a recorded run.

    Up to 10 examples get a line each, which is the running total of their score. For more, each step shows
    the sum of its positive scores and that of its negative ones. Over all examples of a loss that is a mean,
    the two mirror each other.

    >>> scores = torch.tensor([[1.0, 0.0], [0.0, -0.5], [2.0, 0.0]])
    >>> figure = fgrad.plot.by_step(scores, labels=["planted", "other"])
    >>> figure.axes[0].lines[0].get_ydata().tolist()
    [0.0, 1.0, 1.0, 3.0]

    Args:
        scores: One query's scores, `(steps, n)`, such as `run.scores_by_step(queries, examples)[0]`.
        labels: A label for each of up to 10 examples.
        unit: The name of the horizontal axis. Pass `"epoch"` for `scores_by_epoch`.

    Returns:
        A matplotlib `Figure`.
    """
    array = _array(scores, "scores")
    if array.ndim != 2 or not array.size:
        raise ValueError(
            f"scores must have shape (steps, n), but has {array.shape}. Pick one query, as in "
            "run.scores_by_step(queries, examples)[0], and keep the axis of the examples."
        )
    steps, count = array.shape
    if labels is not None and len(labels) != count:
        raise ValueError(
            f"scores has {counted(count, 'column')}, but labels has {len(labels)}. Give one for each column."
        )
    if labels is not None and count > _MOST_LINES:
        raise ValueError(
            f"At most {_MOST_LINES} examples get a line and a label, but scores has {count}. Pick some "
            "columns, or leave out labels to see the sums."
        )
    if count <= _MOST_LINES:
        names = [f"column {n}" if labels is None else _label(labels, n) for n in range(count)]
        names = [name if len(name) <= _LABEL_LENGTH else name[: _LABEL_LENGTH - 1] + "…" for name in names]
    else:
        names = ["positive", "negative"]
    figure = _figure(5.6 + 0.075 * max(map(len, names)), 3)
    axes = figure.subplots()
    handles: Sequence[Artist]
    if count <= _MOST_LINES:
        handles = axes.plot(np.pad(array.cumsum(0), ((1, 0), (0, 0))))
        axes.set_ylabel("running total of the score")
    else:  # outlines, since thousands of bars are slow to draw
        handles = [
            axes.stairs(array.clip(min=0).sum(1), fill=True, color=_HELPS),
            axes.stairs(array.clip(max=0).sum(1), fill=True, color=_HARMS),
        ]
        axes.set_ylabel("sum of scores")
    axes.set(xlim=(0, steps), xlabel=unit)
    axes.locator_params("x", integer=True)
    axes.axhline(0, color="gray", linewidth=0.8, zorder=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=_FONT_SIZE)
    # The names come afterwards, since a legend may drop those that start with an underscore.
    legend = figure.legend(handles, [""] * len(names), loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **_PLAIN)
    return figure


def tokens(tokens: Sequence[Sequence[str]], scores: Any, *, width: int = 90) -> Figure:
    """Draw texts with each token shaded by its score, blue if positive and orange if negative.

    All texts share one scale. For `found = fitted.scores_by_token(...)`, pass `found.tokens[q]` and
    `found.values[q]`. Scripts that the font DejaVu Sans Mono lacks show as boxes.

    >>> figure = fgrad.plot.tokens([["It", " is", " blue"]], torch.tensor([[0.0, 0.1, 2.0]]))
    >>> [text.get_text() for text in figure.axes[0].texts]
    ['It', ' is', ' blue']

    Args:
        tokens: A list of strings for each text.
        scores: A row for each text, with a score for each token. A row may be padded with zeros.
        width: The number of characters at which lines break.

    Returns:
        A matplotlib `Figure`.
    """
    if isinstance(tokens, str) or not tokens or any(isinstance(text, str) for text in tokens):
        raise TypeError(
            "tokens needs a list of strings for each text. For one text, pass [tokens], [scores]."
        )
    if len(scores) != len(tokens):
        raise ValueError(f"There are {len(tokens)} texts, but {len(scores)} rows of scores.")
    placed, line = [], 0.0
    for number, (text, row) in enumerate(zip(tokens, scores, strict=True)):
        row = _array(row, "scores")
        if row.ndim != 1 or len(row) < len(text) or row[len(text) :].any():
            raise ValueError(
                f"Text {number} has {len(text)} tokens, but its scores have shape {row.shape}. Give one for "
                "each token. In a language model, entry t of token_scores belongs to token t + 1."
            )
        column = 0
        for token, score in zip(map(printable, map(str, text)), row, strict=False):
            if column and column + len(token) > width:
                column, line = 0, line + 1
            placed.append((token, float(score), column, line))
            column += len(token)
        line += 1.3
    return _shaded(placed, line)


def _shaded(placed: Sequence[tuple[str, float, int, float]], lines: float) -> Figure:
    """The axes count characters and lines, which a monospace font keeps exact."""
    columns = max([40, *(column + len(token) for token, _, column, _ in placed)])
    largest = max([abs(score) for _, score, _, _ in placed], default=0.0)
    figure = _figure(columns * 0.602 * _FONT_SIZE / 72 + 0.2, 0.22 * (lines + 1) + 0.1, layout=None)
    margin = 0.1 / figure.get_figwidth()
    axes = figure.add_axes((margin, 0, 1 - 2 * margin, 1), xlim=(0, columns), ylim=(lines + 0.7, -0.8))
    axes.axis("off")
    for token, score, column, line in placed:
        if score:
            color, alpha = _HELPS if score > 0 else _HARMS, 0.75 * abs(score) / largest
            axes.barh(line, len(token), 0.9, column, color=color, alpha=alpha, linewidth=0)
        axes.text(column, line, token, va="center_baseline", family="DejaVu Sans Mono", **_PLAIN)
    figure.text(
        margin, 0.05 / figure.get_figheight(), f"strongest shade: ±{largest:.2g}", alpha=0.7, **_PLAIN
    )
    return figure


# Dollar signs in users' text are no formulas.
_PLAIN: dict[str, Any] = {"fontsize": _FONT_SIZE, "parse_math": False, "usetex": False}


def _figure(width: float, height: float, layout: str | None = "constrained") -> Figure:
    """Not one of pyplot's, so it shows once as a cell's value and is freed like any object."""
    try:
        kind = importlib.import_module("matplotlib.figure").Figure
    except ImportError:
        raise ImportError("fgrad.plot needs matplotlib: pip install matplotlib") from None
    figure: Figure = kind((width, height), layout=layout)
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _png(figure: Figure) -> bytes:
    """Until pyplot has been used, a notebook knows no way to show a figure."""
    figure.savefig(stream := io.BytesIO(), format="png")
    return stream.getvalue()


def _array(value: Any, name: str) -> Any:
    array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else np.asarray(value, float)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or inf, which cannot be drawn.")
    return array


def _label(labels: Any, index: int) -> str:
    if labels is None:
        return ""
    label = labels[index]
    return printable(str(label.tolist() if isinstance(label, (Tensor, np.generic)) else label))


def _show(axes: Axes, item: Any, title: str, caption: str, color: str | None) -> None:
    image = _array(item[0] if isinstance(item, tuple) else item, "An image")
    if image.ndim == 3 and image.shape[0] in (1, 3, 4):
        image = image.transpose(1, 2, 0)
    if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"An image has shape {image.shape}. Reshape it to (H, W), or to 1, 3 or 4 channels first or last."
        )
    # Inputs are often normalized, and would be clipped.
    axes.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
    heading = axes.set_title(title, pad=3, **_PLAIN)
    heading.set_color(color or heading.get_color())
    axes.set_xlabel(caption, labelpad=2, **_PLAIN)
