"""`init`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fgrad import _torch, random, tree
from fgrad._batching import MapWatcher
from fgrad._core.plan import EMPTY
from fgrad._core.watcher import Watcher, running
from fgrad.errors import is_out_of_memory
from fgrad.nn.adapters import Adapters
from fgrad.nn.constructors import Constructors, Step
from fgrad.nn.converted import Converted
from fgrad.nn.inventory import Inventory, State
from fgrad.nn.seeding import Seeding
from fgrad.tree.core import describe
from fgrad.tree.display import quoted
from fgrad.tree.filters import FilterLike

Model = nn.Module | Callable[[], nn.Module]


@_torch.entry_point
def init(model: Model, key: Tensor, trainable: FilterLike | None = None) -> State:
    """Draw fresh parameters for a model from a key, as if it were constructed anew.

    The model and the global generators stay as they are. The same key gives the same values on the same kind
    of device.

    >>> model, key = torch.nn.Linear(3, 2), fgrad.random.key(0)
    >>> torch.equal(fgrad.nn.init(model, key)["weight"], fgrad.nn.init(model, key)["weight"])
    True
    >>> fgrad.nn.init(lambda: torch.nn.Linear(3, 2), fgrad.random.split(key, 5), "bias")["bias"].shape
    torch.Size([5, 2])

    Args:
        model: A module, or a function without arguments that constructs one. A function works for any model.
        key: A random key, or a batch of keys for an ensemble.
        trainable: A filter for the parameters to return. The default is those that require grad.

    Returns:
        A dict like the `params` of :func:`make_functional`, without buffers. With a batch of keys, each
        tensor has the batch's leading axes.

    Note:
        Given a module, `init` repeats what its constructors did. That covers `reset_parameters`, calls such
        as `self.apply(fn)` and `nn.init.zeros_(self.head.bias)`, Hugging Face's `_init_weights`, and the
        start of a LoRA or IA3 adapter. It does not know what was done after construction, and a weight that
        was tied then is drawn as under its first name.

        A bare `nn.Parameter(torch.randn(...))`, a loop over the layers as in torchvision, and weight norm
        cannot be repeated. The error then names the parameters. Pass a function instead.
    """
    if not callable(model):
        raise TypeError(f"init takes a module, or a function that constructs one, but got {describe(model)}.")
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.shape[-1:] != (2,):
        random.single(key)  # says what a key is
    if not key.numel():
        raise ValueError("The batch of keys is empty. Pass at least one key.")
    for watcher in running.watchers[::-1]:
        if isinstance(watcher, MapWatcher) and watcher.level.is_innermost and watcher.level.holds(key):
            keys = watcher.level.unwrap(key)
            with watcher.level.suspended():
                stacks = init(model, keys, trainable)
            return {name: watcher.level.wrap(stack) for name, stack in stacks.items()}
    unwatched = [mode for mode in _torch.mode_stack() if not isinstance(mode, Watcher)]
    words = key.reshape(-1, 2).tolist()
    with _torch.Modes(unwatched), _torch.Suspension(1), torch.inference_mode(False):
        draw = _Redrawing(model, trainable) if isinstance(model, nn.Module) else None
        members = []
        for pair in words:
            seeding = Seeding(torch.tensor(pair, device="cpu"))
            with seeding.applied():
                members.append(draw(seeding) if draw else _constructed(model, trainable))
        if key.ndim == 1:
            return members[0]
        return {name: stack.unflatten(0, key.shape[:-1]) for name, stack in tree.stack(members).items()}


def _constructed(construct: Callable[[], nn.Module], trainable: FilterLike | None) -> State:
    model = construct()
    if not isinstance(model, nn.Module):
        raise TypeError(f"init needs a function that returns a module, but it returned {describe(model)}.")
    # Copies, since the function may have put a module of the caller's into it.
    return {name: model.get_parameter(name).detach().clone() for name in Inventory(model).chosen(trainable)}


class UnknownInitializerError(ValueError):
    """No step that can be taken again sets a parameter."""


class _Redrawing:
    """Takes the steps of a model's constructors again, on a copy whose parameters start as NaN."""

    def __init__(self, model: nn.Module, trainable: FilterLike | None) -> None:
        inventory = Inventory(model)
        self._names = inventory.chosen(trainable)
        self._converted = Converted(model, inventory, set(), copy=False)
        self._tensors = dict(model.named_parameters()) | dict(model.named_buffers())

    def __call__(self, seeding: Seeding) -> State:
        with contextlib.suppress(
            UnknownInitializerError
        ):  # the selected ones may depend on others, or a step set both
            return self._attempt(seeding, self._names)
        return self._attempt(seeding, [])

    def _attempt(self, seeding: Seeding, only: Sequence[str]) -> State:
        """With `only`, it leaves out the steps and the memory that other parameters alone need."""
        model = self._blank_model()
        wanted = {id(model.get_parameter(name)) for name in only} or set(map(id, model.parameters()))
        everything, adapters, constructors = list(model.parameters()), Adapters(model), Constructors(model)
        wanted |= set(map(id, adapters.originals(wanted)))
        steps = list(enumerate([*constructors.steps(model, set()), *adapters.steps(constructors)]))
        steps = [(n, step) for n, step in steps if not wanted.isdisjoint(map(id, _parameters(step)))]
        wanted |= {id(p) for _, step in steps for p in _parameters(step, recurse=False)}
        for parameter in everything:
            if id(parameter) in wanted:
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        _untie(model)
        culprits = _take(steps, seeding, [p for p in everything if id(p) not in wanted])
        adapters.put_back()
        params = {name: model.get_parameter(name) for name in self._names}
        unknown = [name for name, p in params.items() if not _is_inexact(p) or p.isnan().any()]
        if not unknown:
            return {name: p.detach().to(self._tensors[name].dtype) for name, p in params.items()}
        holder = type(model.get_submodule(unknown[0].rpartition(".")[0]))
        owner, cause = culprits.get(id(params[unknown[0]]), (holder, None))
        raise UnknownInitializerError(
            f"init knows no initializer for {quoted(unknown)}: {owner.__name__} may set "
            f"{quoted(unknown[:1])} in a way that cannot be repeated on an existing model. Pass a function "
            "that constructs the model, as in init(lambda: Net(...), key), or leave these parameters out "
            "with trainable=."
        ) from cause

    def _blank_model(self) -> nn.Module:
        entries = self._converted.inventory.entries
        blanks = {name: _blank(self._tensors[name]) for name, entry in entries.items() if entry.is_parameter}
        return self._converted.module(self._tensors | blanks, shared=blanks)


def _take(
    steps: list[tuple[int, Step]], seeding: Seeding, hollow: list[nn.Parameter]
) -> dict[int, tuple[type, Exception | None]]:
    """For each parameter that became unknown, the class at fault, and the error if its step failed."""
    watcher, culprits = Watcher(hollow, EMPTY), {}
    for number, step in steps:
        seeding.start(number)
        cause = None
        if step.run:
            try:
                with torch.no_grad():
                    watcher.run(step.run)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                cause = error
            if watcher.outcome:
                raise UnknownInitializerError("A step writes to a parameter that was given no memory.")
            if cause is None:
                continue
        for parameter in _parameters(step):
            culprits[id(parameter)] = step.owner, cause
            if _is_inexact(parameter) and 0 not in parameter.stride():
                parameter.data = torch.full_like(parameter, torch.nan)
    return culprits


def _parameters(step: Step, recurse: bool = True) -> Iterator[Tensor]:
    return iter([step.scope]) if isinstance(step.scope, Tensor) else step.scope.parameters(recurse)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _blank(like: Tensor) -> Tensor:
    """NaN in that shape, in the memory of one value."""
    fill, device = torch.nan if _is_inexact(like) else 0, "cpu" if like.is_meta else like.device
    return torch.full((), fill, dtype=like.dtype, device=device).expand(like.shape)


def _untie(model: nn.Module) -> None:
    """Each layer first draws a weight of its own. Unless a constructor ties them, the first name's counts."""
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(parameter) in seen and 0 not in parameter.stride():
                setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
            seen.add(id(parameter))
