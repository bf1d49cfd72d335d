"""One run of a converted model."""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import _torch, tree
from fgrad.calls.draws import Keys
from fgrad.calls.operands import Args, Kwargs, requires_grad
from fgrad.calls.watcher import Copy, Outcome, Plan, Restart, copies, running, until_done
from fgrad.nn.adjustments import adjustments
from fgrad.nn.blueprint import Blueprint
from fgrad.nn.generators import SEEDED, GlobalSeeds, OwnGenerators, may_seed, sources_of_draws
from fgrad.nn.inventory import Entry, Inventory, State
from fgrad.nn.looks import Look, add_attributes, attributes_of
from fgrad.nn.loose import Constant, Part, View, constants_of
from fgrad.nn.pickling import check_self_contained
from fgrad.nn.strays import Strays
from fgrad.nn.survey import ATOMS, Survey
from fgrad.nn.watcher import TRACKED, ModelWatcher, Originals
from fgrad.nn.writes import Marks, may_write_unseen
from fgrad.transforms.closures import Closures
from fgrad.transforms.generators import Closed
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
        survey = Survey(model)
        self._blueprint, owned = Blueprint.of(survey)
        bases = collections.defaultdict(list)
        for tensor in owned:
            if name := inventory.name_of(tensor):
                bases[_torch.storage_key(tensor)].append((name, tensor))

        def find_view(tensor: Tensor) -> View | None:
            return View.find(tensor, bases[_torch.storage_key(tensor)])

        in_state = {id(tensor): inventory.name_of(tensor) or find_view(tensor) for tensor in owned}
        loose = constants_of([tensor for tensor in owned if not in_state[id(tensor)]], copy)
        # Where each tensor of the blueprint comes from. A string is a name in the state.
        self._sources = [in_state[id(tensor)] or loose[id(tensor)] for tensor in owned]
        self._constants = list(dict.fromkeys(s.whole if isinstance(s, Part) else s for s in loose.values()))
        self._loose_attributes = {
            place: attributes
            for place, tensor in enumerate(owned)
            if not inventory.name_of(tensor) and (attributes := attributes_of(tensor))
        }
        # Choosing a parameter unfreezes it, as it would take `requires_grad_()` to train it in the model.
        looks = {
            name: entry.look and Look(entry.look.cls, entry.look.requires_grad or name in trainable)
            for name, entry in inventory.entries.items()
        }
        self._looks = [*looks.values(), *(constant.look for constant in self._constants)]
        reached = list(survey.objects.values())
        with contextlib.suppress(ReferenceError):  # a dead proxy
            reached += Closures([model]).objects
        strays = Strays(reached, inventory, find_view)
        self.sources_of_draws = sources_of_draws(reached, survey.copied)
        # Then the first call in each mode runs on copies, whose versions show what it writes to.
        self._may_write_unseen = may_write_unseen(reached)
        # Else the global generators are looked at only in those first calls, which keeps the others quick.
        self._may_seed = may_seed(reached)
        self._tried: set[tuple[bool | None, str | None]] = set()
        self._originals = Originals(inventory, strays, inventory.identities | strays.identities, self._looks)
        self._device_ids = {
            n: m.device_ids for n, m in model.named_modules() if isinstance(m, nn.DataParallel)
        }
        self._has_batch_norm = any(isinstance(module, _torch.BatchNorm) for module in model.modules())
        self._adjustments = list(
            adjustments(model, lambda p: p.requires_grad or inventory.name_of(p) in trainable)
        )
        # Which tensors forward writes to. Remembered, so that only the first call starts twice.
        self._plan: Plan = set()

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
        return vars(self) | {"_blueprint": (model, blanks), "_originals": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        model, blanks = state["_blueprint"]
        self._blueprint, owned = Blueprint.of(Survey(model))
        sources = dict(zip(map(id, blanks), self._sources, strict=True))
        attributes = {id(blanks[place]): found for place, found in self._loose_attributes.items()}
        for tensor in (tensor for tensor in owned if id(tensor) not in sources):
            if tensor.is_meta:
                raise pickle.UnpicklingError(
                    f"This apply cannot be unpickled: its {self.title} computes tensors from its weights as "
                    "it is loaded. Pickle the model, and call make_functional after loading it."
                )
            sources[id(tensor)] = constant = Constant(tensor, copy=False)
            self._constants.append(constant)
            self._looks.append(constant.look)
        self._sources = [sources[id(tensor)] for tensor in owned]
        self._loose_attributes = {n: attributes[id(t)] for n, t in enumerate(owned) if id(t) in attributes}
        self._originals = Originals(
            self.inventory, Strays([], self.inventory, lambda _: None), frozenset(), self._looks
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
        plan = self._plan - {SEEDED} if options.key is None else set(self._plan)
        generators = OwnGenerators(options.key)
        mode = options.train, "a function" if callable(options.method) else options.method
        is_first = mode not in self._tried
        is_trial = is_first and self._may_write_unseen

        def attempt() -> tuple[Any, nn.Module] | Outcome:
            tensors = _distinct([t.clone() for t in protected] if is_trial else copies(protected, plan))
            if TRACKED in plan:
                tensors = list(map(_tracked, tensors, self._looks))
            own = {
                entry.name: tensor if entry.is_plain and tensor is given else _dressed(entry, tensor, given)
                for entry, tensor, given in zip(entries.values(), tensors, protected, strict=False)
            }
            constants = dict(zip(self._constants, tensors[len(entries) :], strict=True))
            model, held = self._built(own, constants, {name: t.clone() for name, t in filled.items()})
            own_args, own_kwargs, clones = _copied(args, kwargs)
            watcher = ModelWatcher(
                protected, plan, Keys(options.key), self._originals, own, constants, clones
            )
            if held:
                generators.start(held, SEEDED in plan)
            marks = Marks(tensors if is_trial else protected)
            try:
                result = watcher.run(lambda: (self._call(model, options, own_args, own_kwargs), model))
            finally:
                dressed = marks.undo_attributes() if not is_trial else []
            if written := marks.written():
                plan.update(map(Copy, written))
                if not is_trial:
                    self._plan = self._plan | set(map(Copy, written))
                    raise self._unseen_write(written)
            if isinstance(result, Outcome):
                return result
            if dressed and (needs := {Copy(index) for index in dressed} - plan):
                return Restart({*needs})
            return Restart({SEEDED}) if held and generators.need_seeds() else result

        if is_first or self._may_seed or callable(options.method):
            with (seeds := GlobalSeeds()):
                result = until_done(plan, attempt)
            self._may_seed |= seeds.were_set
        else:
            result = until_done(plan, attempt)
        self._plan = plan - {TRACKED}  # or the outputs of other methods would come to require grad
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
        tensors = [own[s] if isinstance(s, str) else _loose(s, own, constants) for s in self._sources]
        for place, attributes in self._loose_attributes.items():
            add_attributes(tensors[place], attributes)
        model, generators = self._blueprint.build(tensors)
        for name, tensor in filled.items():
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, tensor)
        return model, generators

    def _call(self, model: nn.Module, options: Options, args: Args, kwargs: Kwargs) -> Any:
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

    def module(self, state: Mapping[str, Tensor]) -> nn.Module:
        """An ordinary module with copies of the state's tensors."""
        own: State = {}
        for entry, tensor in zip(
            self.inventory.entries.values(), self.inventory.tensors_of(state), strict=True
        ):
            tensor = tensor.detach().clone()
            tensor = nn.Parameter(tensor, entry.requires_grad) if entry.is_parameter else tensor
            add_attributes(tensor, entry.attributes)
            for hook in entry.hooks if tensor.requires_grad else ():
                tensor.register_hook(hook)
            own[entry.name] = tensor
        constants = {constant: constant.fresh() for constant in self._constants}
        filled = {name: t.detach().clone() for name, t in self.inventory.filled_buffers(state).items()}
        model = self._built(own, constants, filled)[0]
        for name, module in model.named_modules():
            _torch.restore_wrapper(module, self._device_ids.get(name))
        return model


def _loose(source: View | Part | Constant, own: State, constants: Mapping[Constant, Tensor]) -> Tensor:
    if isinstance(source, Constant):
        return constants[source]
    return source.of(own) if isinstance(source, View) else source.of(constants)


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    """One tensor under two names must not tie them, as it does not under a transform."""
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    last = {id(tensor): index for index, tensor in enumerate(tensors)}
    return [tensor if last[id(tensor)] == index else tensor.clone() for index, tensor in enumerate(tensors)]


def _tracked(tensor: Tensor, look: Look | None) -> Tensor:
    """A copy that forward can differentiate with respect to, if it can in the model."""
    if not (look and look.requires_grad):
        return tensor
    with torch.enable_grad(), _torch.requires_grad_allowed():
        tensor = tensor.clone()  # `detach` would drop a tangent
        return tensor if tensor.requires_grad else tensor.requires_grad_()


def _dressed(entry: Entry, tensor: Tensor, given: Tensor) -> Tensor:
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
        _torch.mark_as_parameter(tensor)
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
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, _torch.BatchNorm))
    return [name or type(m).__name__ for name, m in layers if m.training or m.running_mean is None]


def _copied(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, list[Tensor]]:
    """Arguments that the model may write to, and the tensors in them.

    A tensor passed twice stays one tensor, as attention checks.
    """
    clones: dict[int, Tensor] = {}
    copy_of = running.watchers[-1].copy_of if running.watchers else Tensor.clone

    def cloned(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in clones:
            clones[id(leaf)] = clone = copy_of(leaf)
            if vars(leaf) and (attributes := attributes_of(leaf)):
                add_attributes(clone, rebuilt({k: v for k, v in attributes.items() if k not in vars(clone)}))
        return clones.get(id(leaf), leaf)

    def rebuilt(objects: Any) -> Any:
        blueprint, tensors = Blueprint.of(Survey(objects))
        return blueprint.build(list(map(cloned, tensors)))[0]

    def are_simple(leaves: Any) -> bool:
        return all(isinstance(leaf, (Tensor, *ATOMS)) for leaf in leaves)

    if are_simple((*args, *kwargs.values())):
        own: Any = tuple(map(cloned, args)), {name: cloned(value) for name, value in kwargs.items()}
    else:
        leaves, structure = tree.flatten((args, kwargs))
        if are_simple(leaves):
            own = structure.unflatten(map(cloned, leaves))
        else:  # objects, such as a cache of keys and values
            own = structure.unflatten(rebuilt(leaves))
    return own[0], own[1], list(clones.values())
