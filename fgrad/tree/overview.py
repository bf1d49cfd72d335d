"""A tree at a glance."""

from typing import Any

from torch import Tensor

from fgrad.tree.core import Tree, stored_leaves
from fgrad.tree.display import Table, counted


class _Summary(str):
    """The text of a table, which shows itself as that table at a prompt and in a notebook."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summary(tree: Tree, *, limit: int = 20) -> str:
    """Show the path, shape, dtype, device and size of each leaf.

    >>> fgrad.tree.summary({"fc": {"weight": torch.ones(2, 3), "bias": torch.ones(2)}})
    path       shape   dtype    device  count
    fc.weight  (2, 3)  float32  cpu     6
    fc.bias    (2,)    float32  cpu     2
    2 tensors, 8 values, 32 B

    Args:
        tree: A tree.
        limit: Past this many rows, repeated blocks fold into one row, and then the middle is left out.

    Returns:
        A table with totals, which prints as text, or as HTML in a notebook.
    """
    named = stored_leaves(tree)
    tensors = [leaf for _, leaf in named if isinstance(leaf, Tensor)]
    rows = [(path or "(root)", *_cells(leaf)) for path, leaf in named]
    totals = [
        counted(len(tensors), "tensor"),
        counted(sum(leaf.numel() for leaf in tensors), "value"),
        _memory(sum(leaf.numel() * leaf.element_size() for leaf in tensors)),
    ]
    table = Table("", ("path", "shape", "dtype", "device", "count"), rows, ", ".join(totals), limit)
    text = _Summary(table)
    text.html = table._repr_html_()
    return text


def _cells(leaf: Any) -> tuple[str, str, str, str]:
    if not isinstance(leaf, Tensor):
        return "", type(leaf).__name__, "", ""
    return (
        str(tuple(leaf.shape)),
        str(leaf.dtype).removeprefix("torch."),
        str(leaf.device),
        f"{leaf.numel():,}",
    )


def _memory(count: int) -> str:
    for unit, factor in [("GB", 10**9), ("MB", 10**6), ("kB", 10**3)]:
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count} B"
