"""PEFT's adapters, which are put into a model after it has been constructed."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from fgrad.nn.constructors import Constructors, Step


class Adapters:
    """Takes them out of a model, so that its constructors find the layers that they made."""

    def __init__(self, model: nn.Module) -> None:
        self._places: list[tuple[nn.Module, str, Any, dict[str, Any]]] = []
        self._take_out(model, {})

    def _take_out(self, parent: nn.Module, configs: dict[str, Any]) -> None:
        configs = configs | dict(vars(parent).get("peft_config") or {})
        for name, child in list(parent.named_children()):
            if type(child).__module__.startswith("peft."):
                inner = dict(child.named_children())
                if (base := inner.get("base_layer", inner.get("original_module"))) is not None:
                    self._places.append((parent, name, child, configs))
                    setattr(parent, name, base)
                    return self._take_out(parent, configs)
            self._take_out(child, configs)
        return None

    def put_back(self) -> None:
        for parent, name, layer, _ in self._places[::-1]:
            setattr(parent, name, layer)

    def originals(self, wanted: set[int]) -> Iterator[nn.Parameter]:
        """The parameters of which wanted ones start as copies."""
        for _, _, layer, _ in self._places:
            if any(id(p) in wanted for copy in _copies(layer) for p in copy.parameters()):
                yield from layer.original_module.parameters()

    def steps(self, constructors: Constructors) -> Iterator[Step]:
        """Other kinds of adapter get none, so they stay unknown."""
        for _, _, layer, configs in self._places[::-1]:
            for copy in _copies(layer):
                yield Step(copy, functools.partial(_copy, layer.original_module, copy), type(layer))
            for name, config in configs.items():
                how = getattr(config, "init_lora_weights", None)
                is_lora = type(config).__name__ == "LoraConfig" and hasattr(layer, "reset_lora_parameters")
                if is_lora and how in (True, False, "gaussian"):
                    for table in layer.lora_A, layer.lora_B:
                        yield from constructors.steps(table[name], set()) if name in table else ()
                    yield Step(layer, functools.partial(layer.reset_lora_parameters, name, how), type(layer))
                elif getattr(config, "init_ia3_weights", False) and hasattr(layer, "reset_ia3_parameters"):
                    yield Step(layer, functools.partial(layer.reset_ia3_parameters, name), type(layer))


def _copies(layer: nn.Module) -> list[nn.Module]:
    return list(dict(layer.named_children()).get("modules_to_save", nn.ModuleDict()).children())


def _copy(original: nn.Module, copy: nn.Module) -> None:
    for name, parameter in copy.named_parameters():
        parameter.copy_(original.get_parameter(name))
