"""From a checkpoint's names and tensors to a state."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import tree
from fgrad._objects.generators import Closed
from fgrad._torch import modules
from fgrad.errors import warn
from fgrad.io.errors import PathLike
from fgrad.io.foreign import read_checkpoint
from fgrad.nn.converted import Converted
from fgrad.nn.inventory import Inventory, State
from fgrad.tree.core import describe
from fgrad.tree.display import quoted, suggest

Source = Mapping[str, Any] | PathLike

_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "module")
_WRAPPER_SEGMENTS = {*modules.WRAPPER_SEGMENTS.values(), modules.CHECKPOINT_SEGMENT}


class Loader(Closed):
    """Remembers, from the conversion, what a checkpoint does not say."""

    def __init__(self, model: nn.Module, converted: Converted, trainable: set[str], copy: bool) -> None:
        self._converted, self.trainable = converted, trainable
        inventory = converted.inventory
        tensors = {**dict(model.named_buffers()), **dict(model.named_parameters())}
        self._devices = {name: tensor.device for name, tensor in tensors.items()}
        persistent = {inventory.name_of(buffer) for buffer in modules.persistent_buffers(model)}
        self._adapters = {name for module in model.modules() for name in _adapters_of(module)}
        self._defaults: State = {}
        for name, entry in inventory.entries.items():
            # Old checkpoints lack it, and torch loads them.
            if name.rpartition(".")[2] == "num_batches_tracked":
                self._defaults[name] = torch.zeros(entry.shape, dtype=entry.dtype, device="cpu")
            elif not (entry.is_parameter or name in persistent or tensors[name].is_meta):
                self._defaults[name] = tensors[name].detach().clone() if copy else tensors[name].detach()

    def load(
        self,
        source: Source,
        prefix: str,
        fallback: Mapping[str, Tensor],
        device: torch.device | str | None,
        copy: bool = True,
    ) -> tuple[State, State]:
        title, content = "The checkpoint", source
        if isinstance(source, str | os.PathLike):
            title, content = f"The checkpoint {os.fspath(source)}", read_checkpoint(source)
        elif not isinstance(source, Mapping):
            raise TypeError(f"from_state_dict takes a state_dict or a path, but got {describe(source)}.")
        stored = _state_dict_in(content, prefix.rstrip("."), title)
        extra_state = {key: stored.pop(key) for key in list(stored) if _is_extra_state(key)}
        inventory = self._converted.inventory
        vacant = {_bare(name): name for name in inventory.vacant}
        filled = {vacant[_bare(key)]: stored.pop(key) for key in list(stored) if _bare(key) in vacant}
        if (adapter := self._adapter_in(source)) is not None:
            stored = _with_adapter(stored, adapter, inventory)
        names = _matched(stored, inventory)
        spare = {**self._defaults, **fallback}
        _check_names(names, spare, inventory, title)

        keys_of: dict[str | None, list[str]] = {}
        for key, name in names.items():
            keys_of.setdefault(name, []).append(key)
        state: State = {}
        for name, entry in inventory.entries.items():
            if name in keys_of:
                tensor = _agreed({key: stored[key] for key in keys_of[name]}, entry.shape, title)
            else:
                tensor = _agreed({name: spare[name]}, entry.shape, "The fallback")
            own = self._devices[name]
            target = device if device is not None else "cpu" if own.type == "meta" else own
            state[name] = tensor.detach().to(torch.device(target), entry.dtype, copy=copy)
        home = next((tensor.device for tensor in state.values()), device)
        for name, tensor in inventory.filled_buffers(filled).items():
            state[name] = tensor.detach().to(home, copy=True)
        if extra_state:
            self._compare(extra_state, state, title)
        return (
            {name: tensor for name, tensor in state.items() if name in self.trainable},
            {name: tensor for name, tensor in state.items() if name not in self.trainable},
        )

    def _adapter_in(self, source: Source) -> str | None:
        """peft stores "default" in the folder that it is given, and each other adapter in one of its name."""
        if len(self._adapters) == 1:
            return next(iter(self._adapters))
        if isinstance(source, Mapping) or not self._adapters:
            return None
        path = Path(source).absolute()
        folder = (path if path.is_dir() else path.parent).name
        return folder if folder in self._adapters else "default"

    def _compare(self, extra_state: dict[str, Any], state: State, title: str) -> None:
        """A state has no place for what `get_extra_state` returns, so `apply` keeps the model's own."""
        own = {_bare(key): value for key, value in self._converted.module(state).state_dict().items()}
        if other := [key for key, value in extra_state.items() if not _same(value, own.get(_bare(key)))]:
            warn(
                f"{title} has extra state that differs from the model's and is not loaded: {quoted(other)}. "
                "If forward depends on it, call model.load_state_dict before make_functional."
            )


def _state_dict_in(content: Any, prefix: str, title: str) -> dict[str, Any]:
    if isinstance(content, tuple | list) and all(isinstance(part, Mapping) for part in content):
        content = tree.merge({}, *content)  # (params, frozen)
    if not isinstance(content, Mapping):
        raise ValueError(f"{title} holds {describe(content)}, not a state_dict.")
    while True:
        if prefix and isinstance(content.get(prefix), Mapping):
            content, prefix = content[prefix], ""
        wrappers = [key for key in _WRAPPER_KEYS if _holds_tensors(content.get(key))]
        if len(wrappers) > 1:
            raise ValueError(f'{title} has weights under {quoted(wrappers)}. Choose: prefix="{wrappers[0]}".')
        if not wrappers:
            break
        content = content[wrappers[0]]
    stored = {str(key): value for key, value in content.items()}
    if prefix:
        below = {
            key[len(prefix) + 1 :]: value for key, value in stored.items() if key.startswith(f"{prefix}.")
        }
        if not below:
            raise ValueError(
                f'{title} has nothing under the prefix "{prefix}". It has {quoted(list(stored))}.'
            )
        stored = below
    if nested := [key for key, value in stored.items() if _holds_tensors(value) and not _is_extra_state(key)]:
        raise ValueError(f'{title} has weights under {quoted(nested)}. Choose: prefix="{nested[0]}".')
    return stored


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(leaf, Tensor) for leaf in tree.leaves(value))


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == modules.EXTRA_STATE


def _bare(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(segment for segment in path if segment not in _WRAPPER_SEGMENTS), last])


def _adapters_of(module: nn.Module) -> Iterable[str]:
    configs = getattr(module, "peft_config", None)
    return configs if isinstance(configs, Mapping) else ()


def _with_adapter(stored: dict[str, Any], adapter: str, inventory: Inventory) -> dict[str, Any]:
    """peft leaves the adapter's name out of the names that it stores."""
    known = {_bare(name) for name in (*inventory.entries, *inventory.aliases)}
    own = re.escape(adapter)
    pattern = re.compile(rf"\.modules_to_save\.{own}(?=\.)|(?<=_vector)\.{own}\.weight$|\.{own}(?=(\.\w+)?$)")
    names = {short: name for name in known if (short := pattern.sub("", name)) not in known}
    # Of prompt tuning, it stores the encoder's output, which is its weight if it has no other.
    if len(prompts := [name for name in known if name.startswith(f"prompt_encoder.{adapter}.")]) == 1:
        names["prompt_embeddings"] = prompts[0]
    return {names.get(_bare(key), key): value for key, value in stored.items()}


def _matched(keys: Iterable[str], inventory: Inventory) -> dict[str, str | None]:
    """Each key's name in the state. Exact names come first: a model may call a layer of its own "module"."""
    known = {name: name for name in inventory.entries} | inventory.aliases
    readings = [{key: key for key in keys}]
    while readings[-1] and all(rest.partition(".")[0] in _WRAPPER_SEGMENTS for rest in readings[-1].values()):
        readings.append({key: rest.partition(".")[2] for key, rest in readings[-1].items()})
    best = max(readings, key=lambda reading: sum(rest in known for rest in reading.values()))
    by_bare_name: dict[str, str | None] = {}
    for alias, name in known.items():
        if by_bare_name.setdefault(_bare(alias), name) != name:
            by_bare_name[_bare(alias)] = None  # ambiguous
    return {key: known.get(rest) or by_bare_name.get(_bare(rest)) for key, rest in best.items()}


def _check_names(names: dict[str, str | None], spare: State, inventory: Inventory, title: str) -> None:
    present = {*names.values(), *spare}
    missing = [name for name in inventory.entries if name not in present]
    unknown = [key for key, name in names.items() if name is None]
    problems = [
        f"{label} {quoted(found)}"
        for label, found in (("lacks", missing), ("has the unknown", unknown))
        if found
    ]
    if not problems:
        return
    if not unknown:
        hint = " To take what it lacks from a state, pass fallback=."
    elif prefixes := [
        key[: -len(missing[0]) - 1] for key in unknown if missing and key.endswith(f".{missing[0]}")
    ]:
        hint = f' Did you mean to pass prefix="{min(prefixes, key=len)}"?'
    else:
        hint = suggest(_bare(unknown[0]), missing or inventory.entries) or " Is it another model's?"
    raise ValueError(f"{title} {' and '.join(problems)}.{hint}")


def _agreed(values: dict[str, Any], shape: torch.Size, title: str) -> Tensor:
    """The one tensor that these names of a tied tensor hold."""
    for key, value in values.items():
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(
                f'{title} has {describe(value)} at "{key}", where the model needs {tuple(shape)}.'
            )
        if value.is_meta:
            raise ValueError(f'{title} has a tensor without values, on the meta device, at "{key}".')
    tensors: list[Tensor] = list(values.values())
    first, *others = tensors
    if not all(_same(first, other) for other in others):
        raise ValueError(
            f"{title} has different values at {quoted(list(values))}, which are one tied tensor in the "
            "model. Untie them in the model, or keep only one in the checkpoint."
        )
    return first


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        a, b = a.to_dense(), b.to_dense().to(a.device, a.dtype)
        return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
    try:
        return a is b or tree.allclose(tree.to(a, "cpu"), tree.to(b, "cpu"), rtol=0, atol=0, equal_nan=True)
    except (TypeError, ValueError):  # other structures
        return False
