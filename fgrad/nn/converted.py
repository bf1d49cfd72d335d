"""One run of a converted model."""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad._core.driver import copies, until_done
from fgrad._core.plan import Plan, recall, remember
from fgrad._core.watcher import Outcome, Restart, running
from fgrad._kernels.draws import Keys
from fgrad._objects.generators import Closed
from fgrad._objects.parts import reachable
from fgrad._torch import modules
from fgrad._torch.adjustments import adjustments
from fgrad._torch.calls import Args, Kwargs, requires_grad
from fgrad.nn.arguments import Arguments
from fgrad.nn.blueprint import Blueprint
from fgrad.nn.constants import Constant, Part, View, constants_of
from fgrad.nn.derived import DerivedTensors
from fgrad.nn.generators import GlobalSeeds, OwnGenerators, may_seed, sources_of_draws
from fgrad.nn.inventory import Entry, Inventory, State
from fgrad.nn.ownership import Ownership
from fgrad.nn.parameters import ParameterInfo, add_attributes, attributes_of
from fgrad.nn.pickling import check_self_contained
from fgrad.nn.watcher import ModelWatcher, Originals
from fgrad.nn.writes import Versions, may_write_unseen
from fgrad.tree.display import quoted, suggest

Method = str | Callable[..., Any]


@dataclass(frozen=True)
class Options:
    train: bool | None = None
    key: Tensor | None = None
    method: Method | None = None


class Converted(Closed):
    """What every `apply` made from one conversion shares."""

    def __init__(self, model: nn.Module, inventory: Inventory, trainable: set[str], copy: bool) -> None:
        self.title = type(model).__name__
        self.inventory = inventory
        ownership = Ownership(model)
        self._blueprint, owned = Blueprint.of(ownership)
        bases = collections.defaultdict(list)
        for tensor in owned:
            if name := inventory.name_of(tensor):
                bases[_torch.storage_key(tensor)].append((name, tensor))

        def find_view(tensor: Tensor) -> View | None:
            return View.find(tensor, bases[_torch.storage_key(tensor)])

        in_state = {id(tensor): inventory.name_of(tensor) or find_view(tensor) for tensor in owned}
        plain = constants_of([tensor for tensor in owned if not in_state[id(tensor)]], copy)
        # Where each tensor of the blueprint comes from. A string is a name in the state.
        self._sources = [in_state[id(tensor)] or plain[id(tensor)] for tensor in owned]
        self._constants = list(dict.fromkeys(s.whole if isinstance(s, Part) else s for s in plain.values()))
        self._tensor_attributes = {
            place: attributes
            for place, tensor in enumerate(owned)
            if not inventory.name_of(tensor) and (attributes := attributes_of(tensor))
        }
        # Choosing a parameter unfreezes it, as it would take `requires_grad_()` to train it in the model.
        infos = {
            name: entry.info and ParameterInfo(entry.info.cls, entry.info.requires_grad or name in trainable)
            for name, entry in inventory.entries.items()
        }
        self._infos = [*infos.values(), *(constant.info for constant in self._constants)]
        reached = list(ownership.objects)
        with contextlib.suppress(ReferenceError):  # a dead proxy
            reached += reachable([model])
        derived = DerivedTensors(reached, inventory, find_view)
        self.sources_of_draws = sources_of_draws(reached, ownership.copied)
        # Then the first call in each mode runs on copies, whose versions show what it writes to.
        self._may_write_unseen = may_write_unseen(reached)
        # Else the global generators are looked at only in those first calls, which keeps the others quick.
        self._may_seed = may_seed(reached)
        self._tried: set[tuple[bool | None, str | None]] = set()
        self._originals = Originals(
            inventory, derived, inventory.identities | derived.identities, self._infos
        )
        self._device_ids = {
            n: m.device_ids for n, m in model.named_modules() if isinstance(m, nn.DataParallel)
        }
        self._has_batch_norm = any(isinstance(module, modules.BatchNorm) for module in model.modules())
        self._adjustments = list(
            adjustments(model, lambda p: p.requires_grad or inventory.name_of(p) in trainable)
        )

    def __copy__(self) -> Converted:
        """So a model that holds an `apply` shares this, rather than rebuilding it for each call."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        entries = self.inventory.entries
        blanks = [
            torch.empty(entries[s].shape, dtype=entries[s].dtype, device="meta")
            if isinstance(s, str)
            else torch.empty(0, device="meta")
            for s in self._sources
        ]
        model = self._blueprint.build(blanks)[0]
        self.check_self_contained(model)
        return vars(self) | {"_blueprint": (model, blanks), "_originals": None, "_tried": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        model, blanks = state["_blueprint"]
        self._blueprint, owned = Blueprint.of(Ownership(model))
        sources = dict(zip(map(id, blanks), self._sources, strict=True))
        attributes = {id(blanks[place]): found for place, found in self._tensor_attributes.items()}
        for tensor in (tensor for tensor in owned if id(tensor) not in sources):
            if tensor.is_meta:
                raise pickle.UnpicklingError(
                    f"This apply cannot be unpickled: its {self.title} computes tensors from its weights as "
                    "it is loaded. Pickle the model, and call make_functional after loading it."
                )
            sources[id(tensor)] = constant = Constant(tensor, copy=False)
            self._constants.append(constant)
            self._infos.append(constant.info)
        self._sources = [sources[id(tensor)] for tensor in owned]
        self._tensor_attributes = {n: attributes[id(t)] for n, t in enumerate(owned) if id(t) in attributes}
        self._originals = Originals(
            self.inventory, DerivedTensors([], self.inventory, lambda _: None), frozenset(), self._infos
        )

    def check_self_contained(self, root: Any) -> None:
        check_self_contained([root], self._originals)

    @_torch.entry_point
    def run(
        self, options: Options, state: Mapping[str, Tensor], args: Args, kwargs: Kwargs
    ) -> tuple[Any, Any]:
        """The output, and the private model that gave it."""
        entries = self.inventory.entries
        protected = [*self.inventory.tensors_of(state), *(constant.value for constant in self._constants)]
        filled = self.inventory.filled_buffers(state)
        known = recall(self)
        if known.seeds_generators and options.key is None:
            known = replace(known, seeds_generators=False)
        generators = OwnGenerators(options.key)
        mode = options.train, "a function" if callable(options.method) else options.method
        is_first = mode not in self._tried
        is_trial = is_first and self._may_write_unseen

        def attempt(plan: Plan) -> tuple[Any, nn.Module] | Outcome:
            tensors = _distinct([t.clone() for t in protected] if is_trial else copies(protected, plan))
            if plan.tracks_parameters:
                tensors = list(map(_tracked, tensors, self._infos))
            own = {
                entry.name: tensor
                if entry.is_plain and tensor is given
                else _with_metadata(entry, tensor, given)
                for entry, tensor, given in zip(entries.values(), tensors, protected, strict=False)
            }
            constants = dict(zip(self._constants, tensors[len(entries) :], strict=True))
            model, held = self._built(own, constants, {name: t.clone() for name, t in filled.items()})
            arguments = Arguments(args, kwargs)
            watcher = ModelWatcher(
                protected, plan, Keys(options.key), self._originals, own, constants, arguments.clones.values()
            )
            if held:
                generators.start(held, plan.seeds_generators)
            versions = Versions(tensors if is_trial else protected)
            try:
                result = watcher.run(lambda: (self._call(model, options, arguments), model))
            finally:
                annotated = versions.undo_attributes() if not is_trial else []
            if written := versions.written():
                remember(self, Plan(copies=frozenset(written)))
                if not is_trial:
                    raise self._unseen_write(written)
            if isinstance(result, Outcome):
                return result
            if not plan.copies.issuperset(annotated):
                return Restart(Plan(copies=frozenset(annotated)))
            if held and generators.need_seeds():
                return Restart(Plan(seeds_generators=True))
            if plan is not known:  # not the tracking, or the outputs of other methods would require grad
                remember(self, replace(plan, tracks_parameters=False))
            return result

        if is_first or self._may_seed or callable(options.method):
            with (seeds := GlobalSeeds()):
                result = until_done(attempt, known)
            self._may_seed |= seeds.were_set
        else:
            result = until_done(attempt, known)
        if is_first and not (is_trial and torch.is_inference_mode_enabled()):  # there copies have no versions
            self._tried.add(mode)
        return result

    def _unseen_write(self, indices: list[int]) -> RuntimeError:
        names = [name for index, name in enumerate(self.inventory.entries) if index in indices]
        return RuntimeError(
            f"{quoted(names) if names else 'A tensor attribute'} changed in place while {self.title} ran, by "
            "code that torch does not report, such as a C++ extension, or by another thread. Restore the "
            "state. From now on, this apply gives the model a copy."
        )

    def _built(
        self, own: State, constants: Mapping[Constant, Tensor], filled: State
    ) -> tuple[nn.Module, list[Any]]:
        """The model, and the generators that it holds."""
        tensors = [own[s] if isinstance(s, str) else _attribute(s, own, constants) for s in self._sources]
        for place, attributes in self._tensor_attributes.items():
            add_attributes(tensors[place], attributes)
        model, generators = self._blueprint.build(tensors)
        for name, tensor in filled.items():
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, tensor)
        return model, generators

    def _call(self, model: nn.Module, options: Options, arguments: Arguments) -> Any:
        args, kwargs = arguments.args, arguments.kwargs
        for path, adjust in self._adjustments:
            adjust(model.get_submodule(path))
        if options.train is not None:
            model.train(options.train)
        if self._has_batch_norm and running.example_notes:
            running.example_notes[-1].update(dict.fromkeys(_batch_statistics_layers(model)))
        if options.method is None:
            return model(*args, **kwargs)
        if isinstance(options.method, str):
            return _find_method(model, options.method)(*args, **kwargs)
        return options.method(model, *args, **kwargs)

    def module(self, state: Mapping[str, Tensor], shared: Container[str] = ()) -> nn.Module:
        """An ordinary module with copies of the state's tensors, but for those named in `shared`."""
        own: State = {}
        for entry, tensor in zip(
            self.inventory.entries.values(), self.inventory.tensors_of(state), strict=True
        ):
            tensor = tensor.detach() if entry.name in shared else tensor.detach().clone()
            tensor = nn.Parameter(tensor, entry.requires_grad) if entry.is_parameter else tensor
            add_attributes(tensor, entry.attributes)
            for hook in entry.hooks if tensor.requires_grad else ():
                tensor.register_hook(hook)
            own[entry.name] = tensor
        constants = {constant: constant.fresh() for constant in self._constants}
        filled = {name: t.detach().clone() for name, t in self.inventory.filled_buffers(state).items()}
        model = self._built(own, constants, filled)[0]
        for name, module in model.named_modules():
            modules.restore_wrapper(module, self._device_ids.get(name))
        return model


def _attribute(source: View | Part | Constant, own: State, constants: Mapping[Constant, Tensor]) -> Tensor:
    if isinstance(source, Constant):
        return constants[source]
    return source.of(own) if isinstance(source, View) else source.of(constants)


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    """One tensor under two names must not tie them, as it does not under a transform."""
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    last = {id(tensor): index for index, tensor in enumerate(tensors)}
    return [tensor if last[id(tensor)] == index else tensor.clone() for index, tensor in enumerate(tensors)]


def _tracked(tensor: Tensor, info: ParameterInfo | None) -> Tensor:
    """A copy that forward can differentiate with respect to, if it can in the model."""
    if not (info and info.requires_grad):
        return tensor
    with torch.enable_grad(), _torch.requires_grad_allowed():
        tensor = tensor.clone()  # `detach` would drop a tangent
        return tensor if tensor.requires_grad else tensor.requires_grad_()


def _with_metadata(entry: Entry, tensor: Tensor, given: Tensor) -> Tensor:
    """A stand-in for a state's tensor, with the original's hooks and attributes."""
    hooks = entry.hooks if entry.hooks and torch.is_grad_enabled() and requires_grad(tensor) else ()
    if tensor is given:
        if not (hooks or entry.attributes or entry.is_written_unseen):
            return tensor
        needs_memory = hooks or entry.is_written_unseen or tensor.layout != torch.strided
        tensor = tensor.clone() if needs_memory else tensor[...]
    for hook in hooks:
        tensor.register_hook(hook)
    add_attributes(tensor, entry.attributes)
    if entry.is_parameter:
        modules.mark_as_parameter(tensor)
    return tensor


def _find_method(model: nn.Module, path: str) -> Any:
    found: Any = model
    for name in path.split("."):
        if not hasattr(found, name):
            children = dict(found.named_children()) if isinstance(found, nn.Module) else {}
            hint = (
                suggest(name, [*dir(found), *children]) or " Give the dotted name of a method or submodule."
            )
            raise AttributeError(f'In method="{path}", {type(found).__name__} has no "{name}".{hint}')
        found = getattr(found, name)
    if not callable(found):
        raise TypeError(
            f'method="{path}" names a {type(found).__name__}, which cannot be called. '
            "To read an attribute, give a function of the model."
        )
    return found


def _batch_statistics_layers(model: nn.Module) -> list[str]:
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, modules.BatchNorm))
    return [name or type(m).__name__ for name, m in layers if m.training or m.running_mean is None]
