"""The tensors of a converted model: their names, and how a state stands in for them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad._torch import modules
from fgrad.nn.parameters import ParameterInfo, attributes_of
from fgrad.tree.core import describe
from fgrad.tree.display import quoted, suggest
from fgrad.tree.filters import FilterLike, SelectionError, resolve

State = dict[str, Tensor]


@dataclass(frozen=True)
class Entry:
    """A parameter or buffer."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool
    requires_grad: bool
    info: ParameterInfo | None  # of a parameter
    hooks: Sequence[Callable[..., Any]]
    attributes: Mapping[str, Any]  # those that the user set on the tensor
    is_written_unseen: bool  # kernels write to buffers, and TorchScript to anything, where no mode sees it
    original: Callable[[], Tensor | None]  # a weak reference

    @functools.cached_property
    def is_plain(self) -> bool:
        return not (self.hooks or self.attributes or self.is_written_unseen)


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.entries: dict[str, Entry] = {}
        self._names: dict[int, str] = {}
        self.aliases: dict[str, str] = {}
        self._modules = [
            (path, modules.independent_class(module))
            for path, module in model.named_modules(remove_duplicate=False)
        ]
        scripts = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
        self._scripted = {id(tensor) for module in scripts for tensor in module.parameters()}
        for is_parameter, named in ((True, model.named_parameters), (False, model.named_buffers)):
            for name, tensor in named(remove_duplicate=False):
                if id(tensor) in self._names:
                    self.aliases[name] = self._names[id(tensor)]
                else:
                    self._add(name, tensor, is_parameter)
        self._add_unwrapped_names()
        self.identities = frozenset(self._names)
        # Buffers that are None. Forward may set one, so a state may hold it.
        self.vacant = [
            f"{path}.{name}".lstrip(".")
            for path, module in model.named_modules()
            if not isinstance(module, torch.jit.ScriptModule)
            for name in modules.vacant_buffers(module)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows no original."""
        entries = {name: replace(entry, original=_gone) for name, entry in self.entries.items()}
        return vars(self) | {"entries": entries, "_names": {}, "identities": frozenset()}

    def _add(self, name: str, tensor: Tensor, is_parameter: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f'"{name}" belongs to a lazy module and has no shape yet. '
                "Run the model once on an example, or load its weights, before make_functional."
            )
        self._names[id(tensor)] = name
        self.entries[name] = Entry(
            name,
            tensor.shape,
            tensor.dtype,
            is_parameter,
            tensor.requires_grad,
            info=ParameterInfo.of(tensor) if is_parameter else None,
            hooks=_torch.tensor_hooks(tensor),
            attributes=attributes_of(tensor),
            is_written_unseen=not is_parameter or id(tensor) in self._scripted,
            original=weakref.ref(tensor),
        )

    def _add_unwrapped_names(self) -> None:
        """Filters also know each name without the segments of `torch.compile` and `DataParallel`."""
        wrapped = {
            f"{path}.{segment}".lstrip(".")
            for path, cls in self._modules
            if (segment := modules.WRAPPER_SEGMENTS.get(cls.__name__))
        }
        if not wrapped:
            return
        for name in [*self.entries, *self.aliases]:
            segments = name.split(".")
            plain = ".".join(s for n, s in enumerate(segments, 1) if ".".join(segments[:n]) not in wrapped)
            if plain not in self.entries:
                self.aliases.setdefault(plain, self.aliases.get(name, name))

    def name_of(self, tensor: Tensor) -> str | None:
        """If the tensor is one of the original model's."""
        name = self._names.get(id(tensor))
        return name if name is not None and self.entries[name].original() is tensor else None

    # Selecting

    def select(self, spec: FilterLike, *, allow_buffers: bool) -> list[str]:
        """Filters choose among the parameters. Buffers count only where a part matches nothing else."""
        try:
            return self._resolve(spec, with_buffers=False)
        except SelectionError as error:
            try:
                names = self._resolve(spec, with_buffers=True)
            except SelectionError:
                raise error from None
        if allow_buffers:
            return names
        buffers = [name for name in names if not self.entries[name].is_parameter]
        raise SelectionError(
            f"Only parameters can be trainable, but the filter names the buffers {quoted(buffers)}. "
            "To differentiate a floating-point buffer, take it from `frozen` with fgrad.partition."
        )

    def chosen(self, trainable: FilterLike | None) -> list[str]:
        """The parameters that the filter selects, by default those that require grad."""
        if trainable is None:
            return [
                name for name, entry in self.entries.items() if entry.is_parameter and entry.requires_grad
            ]
        return self.select(trainable, allow_buffers=False)

    def _resolve(self, spec: FilterLike, with_buffers: bool) -> list[str]:
        tensors = {name: _described(e) for name, e in self.entries.items() if e.is_parameter or with_buffers}
        aliases = {alias: name for alias, name in self.aliases.items() if name in tensors}

        def lookup(target: Any) -> list[str]:
            return [name for name in self._lookup(target) if name in tensors]

        return resolve(spec, tensors, aliases=aliases, lookup=lookup, where="this model")

    def _lookup(self, target: Any) -> list[str]:
        if not isinstance(target, (Tensor, nn.Module)):
            prefixes = tuple(
                f"{path}." if path else "" for path, cls in self._modules if issubclass(cls, target)
            )
            return [self.aliases.get(n, n) for n in [*self.entries, *self.aliases] if n.startswith(prefixes)]
        tensors = [target] if isinstance(target, Tensor) else [*target.parameters(), *target.buffers()]
        names = [self.name_of(tensor) for tensor in tensors]
        if None in names:
            raise SelectionError(
                f"The filter holds {describe(target)} that is not part of this model: it comes "
                "from another model, a copy or a state. Take it from the converted model, or give its name."
            )
        return [name for name in names if name is not None]

    # Checking a state

    def tensors_of(self, state: Mapping[str, Tensor]) -> list[Tensor]:
        """In the order of `entries`."""
        if not isinstance(state, Mapping):
            raise TypeError(
                f"The first argument must be the state, a dict of tensors, but it is {describe(state)}. "
                "Call apply(fgrad.merge(params, frozen), ...)."
            )
        if state.keys() != self.entries.keys() and state.keys() - self.vacant != self.entries.keys():
            raise ValueError(self._key_problems(state))
        tensors = [state[name] for name in self.entries]
        with _torch.functions_unwatched():
            for entry, tensor in zip(self.entries.values(), tensors, strict=True):
                if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
                    is_stack = isinstance(tensor, Tensor) and tensor.shape[1:] == entry.shape
                    raise ValueError(
                        f'The state has {describe(tensor)} at "{entry.name}", where the model needs shape '
                        f"{tuple(entry.shape)}. "
                        + (
                            "Map over a stack of states with fgrad.vmap."
                            if is_stack
                            else "Pass this model's state."
                        )
                    )
        return tensors

    def filled_buffers(self, state: Mapping[str, Tensor]) -> State:
        """What the state has for buffers that are None in the model."""
        filled = {name: state[name] for name in self.vacant if name in state}
        for name, tensor in filled.items():
            if not isinstance(tensor, Tensor):
                raise ValueError(
                    f'The state has {describe(tensor)} at "{name}". Give a tensor, or leave the name out.'
                )
        return filled

    def _key_problems(self, state: Mapping[str, Tensor]) -> str:
        missing = [name for name in self.entries if name not in state]
        extra = [str(name) for name in state if name not in self.entries and name not in self.vacant]
        problems = [
            f"{label} {quoted(names)}"
            for label, names in (("lacks", missing), ("has the unknown", extra))
            if names
        ]
        if not extra:
            hint = " Pass all of it: fgrad.merge(params, frozen)."
        elif extra[0] in self.aliases:
            hint = f' A state holds "{extra[0]}" only under its other name, "{self.aliases[extra[0]]}".'
        else:
            hint = suggest(extra[0], missing or self.entries) or " Pass a flat dict with this model's names."
        return f"The state {' and '.join(problems)}.{hint}"


def _gone() -> None:
    return None


def _described(entry: Entry) -> Tensor:
    """What a predicate is shown: the model's tensor, or just its outline once the model is gone."""
    original = entry.original()
    if original is not None:
        return original
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta", requires_grad=entry.requires_grad)
