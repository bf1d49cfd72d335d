"""Work with trees, which are nested containers of tensors.

Parameters, gradients, optimizer states and batches are all trees. No function here changes its arguments.

- Mapping: :func:`map`, :func:`map_with_path`.
- Selecting: :func:`select`, :func:`partition`, :func:`merge`, :func:`replace`, :class:`Filter`,
  :class:`Selection`, :class:`SelectionError`.
- Arithmetic: :func:`add`, :func:`sub`, :func:`scale`, :func:`zeros_like`, :func:`vdot`, :func:`norm`,
  :func:`allclose`, :func:`to`.
- Rearranging: :func:`stack`, :func:`unstack`, :func:`ravel`, :func:`to_flat`, :func:`to_nested`.
- Looking inside: :func:`summary`, :func:`size`, :func:`paths`, :func:`leaves`, :func:`leaves_with_path`,
  :func:`structure`, :func:`flatten`, :func:`flatten_with_path`, :func:`unflatten`.

**Containers** are mappings (including Hugging Face's `BatchEncoding` and `ModelOutput`), lists, tuples,
deques, dataclasses, named tuples, `torch.return_types` and `PackedSequence`. None is a container with no
leaves. Anything else is a **leaf**, including a module or a `torch.Size`, unless you call
:func:`register_node`. A tree may be 100 containers deep, and may not contain itself.

A **path** joins keys, positions and field names with dots, as in "encoder.0.weight". Several trees are
matched by key, and any mapping matches any other. Containers are rebuilt with their type and attributes,
without running `__init__` or `__post_init__`. Only a mapping that is not backed by one dict is rebuilt as
`cls(dict)`.

**Arithmetic** acts on tensors, and broadcasts nothing. Other leaves, including Python numbers, pass through
and must be equal in all trees. A number that faces a scalar tensor counts as a tensor, and NumPy arrays are
refused. The results can be differentiated, and all but `allclose` work under `vmap`.
"""

from fgrad.tree.arithmetic import add, allclose, norm, scale, size, sub, to, vdot, zeros_like
from fgrad.tree.core import (
    flatten,
    flatten_with_path,
    leaves,
    leaves_with_path,
    map,
    map_with_path,
    paths,
    structure,
    unflatten,
)
from fgrad.tree.filters import Filter, Selection, SelectionError, select
from fgrad.tree.nodes import register_node
from fgrad.tree.overview import summary
from fgrad.tree.parts import merge, partition, replace
from fgrad.tree.reshape import ravel, stack, to_flat, to_nested, unstack

__all__ = [
    "Filter",
    "Selection",
    "SelectionError",
    "add",
    "allclose",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "merge",
    "norm",
    "partition",
    "paths",
    "ravel",
    "register_node",
    "replace",
    "scale",
    "select",
    "size",
    "stack",
    "structure",
    "sub",
    "summary",
    "to",
    "to_flat",
    "to_nested",
    "unflatten",
    "unstack",
    "vdot",
    "zeros_like",
]
