"""`make_functional`, and the `apply` that it returns."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import random
from fgrad._core.watcher import ModelCall, running
from fgrad.errors import warn
from fgrad.nn.checkpoints import Loader, Source
from fgrad.nn.converted import Converted, Method, Options
from fgrad.nn.inventory import Inventory, State
from fgrad.tree.core import describe
from fgrad.tree.display import Shown, Table, counted, quoted
from fgrad.tree.filters import FilterLike, Selection


def make_functional(
    model: nn.Module, trainable: FilterLike | None = None, *, copy: bool = True
) -> tuple[Apply, State, State]:
    """Split a model into a pure function and two dicts of tensors. The model stays as it is.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    >>> apply, params, frozen = fgrad.nn.make_functional(model, trainable=model[-1])
    >>> list(params), list(frozen)
    (['2.weight', '2.bias'], ['0.weight', '0.bias'])
    >>> apply(fgrad.merge(params, frozen), torch.ones(5, 3)).shape
    torch.Size([5, 1])

    Args:
        model: Any `nn.Module`. A lazy module must have run once, or have loaded its weights.
        trainable: A :doc:`filter </docs/reference/filters>` for the parameters that go into `params`. The
            default is those that require grad.
        copy: Pass False to share the model's memory, as for a large model. Training the model then changes
            the dicts.

    Returns:
        `(apply, params, frozen)`. `apply` is an :class:`Apply`. `params` holds the selected parameters, and
        `frozen` holds the other parameters and all buffers. Both are flat dicts of detached tensors, with the
        names of `named_parameters()` and `named_buffers()`. So a tied tensor has one entry.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"make_functional takes a torch.nn.Module, but got {describe(model)}.")
    _check_not_offloaded(model)
    inventory = Inventory(model)
    entries = inventory.entries
    chosen = set(inventory.chosen(trainable))
    converted = Converted(model, inventory, chosen, copy)
    params: State = {}
    frozen: State = {}
    for name, entry in entries.items():
        tensor = entry.original()
        assert tensor is not None
        (params if name in chosen else frozen)[name] = tensor.detach().clone() if copy else tensor.detach()
    return Apply(converted, Options(), Loader(model, converted, chosen, copy)), params, frozen


def _check_not_offloaded(model: nn.Module) -> None:
    """accelerate leaves tensors without values in such a model, and its hooks load their own in forward."""
    for path, module in model.named_modules():
        hook = vars(module).get("_hf_hook")
        if any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook])):
            place = f'the submodule "{path}"' if path else "this model"
            raise ValueError(
                f"accelerate has offloaded the weights of {place}, and would load them in place of the "
                'state. Load the model whole: without cpu_offload or disk_offload, and with no "cpu" or '
                '"disk" beside a GPU in its device_map.'
            )


class Apply(Shown):
    """A model as a pure function, as :func:`make_functional` returns it.

    Call it as `apply(state, *args, **kwargs)` to get what the model returns. The state is a dict of all
    parameters and buffers, usually `fgrad.merge(params, frozen)`. A missing, extra or misshapen entry is an
    error. All other arguments go to the model.

    `apply` is ordinary differentiable torch code, so `backward()`, `torch.optim`, `no_grad` and
    `inference_mode` work with it. Print it to see which parameters are selected.

    >>> apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(2, 1))
    >>> apply({"weight": torch.ones(1, 2), "bias": torch.zeros(1)}, torch.tensor([3.0, 4.0]))
    tensor([7.])

    Notes:
        **Copies.** A parameter is copied only when forward is about to write to it, or asks for its address
        or storage. That call starts again, so a hook can fire twice in it. A model that reaches TorchScript
        or a complex tensor has all its parameters copied on the first call in each mode. Arguments are always
        copied. Two that overlap in memory become separate, but one tensor passed twice stays one. An output
        that is simply a parameter is the state's own tensor.

        **Hidden writes.** If a C++ extension or another thread writes to a parameter during a call, the call
        raises an error that names it, and later calls use a copy. C++ code that writes through a raw pointer,
        or to a tensor made in inference mode, is not noticed.

        **Warnings.** `apply` warns if forward reads a tensor attribute that was computed from parameters
        before `make_functional`. It also warns if forward asks whether a frozen parameter requires grad while
        you differentiate that parameter.

        **Compiled models** run uncompiled. Before torch 2.13, other threads run uncompiled meanwhile too.
        `to_module` restores a `torch.compile` wrapper, but not `module.compile()`.

        **Padding.** An `nn.TransformerEncoder` in eval mode gives zeros at padded positions where torch's
        inference path does. That is under `no_grad`, or if its first layer was frozen and is not selected.

        **Pickling.** `pickle` and `cloudpickle` can store an `apply` if they can store its model, hooks and
        `method`, and if its code does not reach the original model through a global. The pickle holds no
        parameters, so send the state beside it. The copy selects by names and types, not by the original's
        objects.
    """

    def __init__(self, converted: Converted, options: Options, loader: Loader) -> None:
        self._converted = converted
        self._options = options
        self._loader = loader
        self._sources_of_draws = converted.sources_of_draws  # for a search that does not enter the model

    def __copy__(self) -> Apply:
        return self.using()

    def __deepcopy__(self, memo: dict[int, Any]) -> Apply:
        """Like a function, it never changes."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._converted.check_self_contained(self._options.method)
        return vars(self)

    def __call__(self, state: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        def run(options: Options = self._options) -> Any:
            return self._converted.run(options, state, args, kwargs)[0]

        def run_without_draws() -> Any:
            return (
                run() if self._options.key is None else run(dataclasses.replace(self._options, train=False))
            )

        call = ModelCall(args, kwargs, run, run_without_draws)
        for watcher in running.watchers[::-1]:
            if (output := watcher.call_model(call)) is not NotImplemented:
                return output
        return run()

    def using(
        self, *, train: bool | None = None, key: Tensor | None = None, method: Method | None = None
    ) -> Apply:
        """Make a new `apply` with another mode, key or method. Options that you leave out stay as they are.

        >>> apply, params, _ = fgrad.nn.make_functional(torch.nn.Dropout(0.5))
        >>> apply.using(train=False)(params, torch.ones(3))
        tensor([1., 1., 1.])
        >>> noisy = apply.using(key=fgrad.random.key(0))
        >>> torch.equal(noisy(params, torch.ones(9)), noisy(params, torch.ones(9)))
        True

        Args:
            train: True for train mode and False for eval mode, set by the model's own `train`. Without it,
                each submodule keeps the mode that it had in `make_functional`.
            key: The random key for dropout and all other draws. A draw without a key is an error.
            method: What to call instead of the model. It is the dotted name of a method or submodule, or a
                function of `(model, *args, **kwargs)`.

        Returns:
            An :class:`Apply`.

        Notes:
            The key feeds every dropout and random layer, `rand`, `randn`, `multinomial` and their like, fills
            such as `normal_`, `nn.init` and `torch.distributions`. They keep their distributions and
            gradients, but do not give the numbers of `torch.manual_seed`. An activation checkpoint replays
            the same draws. Under `vmap` and `per_example_grad`, one shared key gives all examples the same
            mask, so pass a key for each.

            - A generator of torch, NumPy or Python that the model holds is copied, and seeded from the key.
              One among the arguments is only copied. Any other generator ignores the key.
            - If forward calls `torch.manual_seed`, the draws still come from the key, and the global
              generators are put back. Only seeding that is hidden in a library, and skipped in the first call
              of each mode, is missed.
            - Poisson, binomial, gamma and Dirichlet draws use a torch generator seeded from the key, of which
              the CPU keeps 32 bits. They cannot be vectorised, and nor can a draw with its own `generator=`.
            - TorchScript and C++ code cannot take a key, so their draws are errors.
        """
        if train is not None and not isinstance(train, bool):
            raise TypeError(f"train must be True or False, but is {describe(train)}.")
        if method is not None and not (isinstance(method, str) or callable(method)):
            raise TypeError(f"method must be a name or a function of the model, but is {describe(method)}.")
        if isinstance(getattr(method, "__self__", method), nn.Module):
            raise TypeError(
                "method belongs to the original model, so it would not see the state. "
                'Give its dotted name instead, such as "encoder" or "encoder.embed".'
            )
        given: dict[str, Any] = {
            "train": train,
            "key": None if key is None else random.single(key),
            "method": method,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        return Apply(self._converted, dataclasses.replace(self._options, **changes), self._loader)

    def with_updates(self, state: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> tuple[Any, State]:
        """Call the model, and also get its new buffers, such as batch norm's running statistics.

        A plain call of `apply` drops these updates.

        >>> apply, params, frozen = fgrad.nn.make_functional(torch.nn.BatchNorm1d(1))
        >>> _, buffers = apply.with_updates(fgrad.merge(params, frozen), torch.tensor([[1.0], [3.0]]))
        >>> frozen["running_mean"], buffers["running_mean"]
        (tensor([0.]), tensor([0.2000]))

        Args:
            state: All parameters and buffers.
            *args: The model's arguments.
            **kwargs: The model's keyword arguments.

        Returns:
            `(output, buffers)`, with every buffer as the call left it. Put them into a state with
            `fgrad.tree.replace`. A buffer that was None is included once forward sets it. Add that one with
            `state | buffers`.
        """
        output, model = self._converted.run(self._options, state, args, kwargs)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        inventory = self._converted.inventory
        names = [name for name, entry in inventory.entries.items() if not entry.is_parameter]
        names += [name for name in inventory.vacant if name in buffers or name in state]
        known = {id(buffers[name]) for name in (*names, *inventory.aliases) if name in buffers}
        if new := [name for name, buffer in buffers.items() if id(buffer) not in known]:
            warn(
                f"Forward registers the new buffers {quoted(new)}, for which a state has no place. "
                "Register them in __init__, as None if they have no value yet."
            )
        if gone := [name for name in names if name not in buffers]:
            warn(f"Forward removes the buffers {quoted(gone)}. with_updates gives the values that they had.")
        # Cloned, because a checkpoint runs forward on this model again.
        return output, {name: (buffers if name in buffers else state)[name].clone() for name in names}

    def select(self, filter: FilterLike) -> Selection:
        """Find the names that a filter matches in the model.

        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
        >>> list(fgrad.nn.make_functional(model)[0].select(torch.nn.LayerNorm))
        ['1.weight', '1.bias']

        Args:
            filter: Any :doc:`filter </docs/reference/filters>`, including modules, module types and tied
                names.

        Returns:
            A :class:`~fgrad.tree.Selection`, which lists the names and works as a filter on a plain dict.
        """
        inventory = self._converted.inventory
        return Selection(
            {name: inventory.entries[name].shape for name in inventory.select(filter, allow_buffers=True)}
        )

    def to_module(self, state: Mapping[str, Tensor]) -> nn.Module:
        """Make an ordinary module from a state.

        >>> apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(2, 1, bias=False))
        >>> apply.to_module({"weight": torch.ones(1, 2)}).weight
        Parameter containing:
        tensor([[1., 1.]], requires_grad=True)

        Args:
            state: All parameters and buffers.

        Returns:
            A new module with copies of the state, and with the model's ties, hooks and `requires_grad` flags.
        """
        model = self._converted.module(state)
        if self._options.train is not None:
            model.train(self._options.train)
        return model

    def to_state_dict(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Make a `state_dict` that the original model loads strictly.

        >>> model = torch.nn.Linear(2, 1)
        >>> apply, params, _ = fgrad.nn.make_functional(model)
        >>> model.load_state_dict(apply.to_state_dict(params))
        <All keys matched successfully>

        Args:
            state: All parameters and buffers.

        Returns:
            A dict in which tied tensors appear under all their names.
        """
        return self._converted.module(state).state_dict()

    def from_state_dict(
        self,
        source: Source,
        *,
        prefix: str = "",
        fallback: Mapping[str, Tensor] | None = None,
        device: torch.device | str | None = None,
    ) -> tuple[State, State]:
        """Read `params` and `frozen` from a checkpoint. No code from a file is run.

        >>> apply, _, _ = fgrad.nn.make_functional(torch.nn.Linear(2, 1), trainable="bias")
        >>> weights = {"module.weight": torch.ones(1, 2), "module.bias": torch.zeros(1)}
        >>> apply.from_state_dict({"state_dict": weights, "epoch": 3})
        ({'bias': tensor([0.])}, {'weight': tensor([[1., 1.]])})

        Args:
            source: A `state_dict`, bare or under the key "state_dict", "model", "model_state_dict" or
                "module". Or the path of a file from safetensors, `torch.save` or `fgrad.save`, of an
                `index.json` with its shards beside it, or of a folder from `save_pretrained`, in which
                safetensors is preferred.
            prefix: Read only the mapping under this key, or the names that start with it and a dot, as in a
                Lightning checkpoint.
            fallback: A state that supplies what the checkpoint lacks, as when it holds only a head or an
                adapter.
            device: Where the tensors go. The default is the model's devices, or the CPU for a model on
                `meta`.

        Returns:
            `(params, frozen)`, split as `make_functional` split the model. They are copies, in the model's
            dtypes.

        Raises:
            ValueError: If an entry is missing, unknown or misshapen, or if tied entries differ.
            fgrad.StorageError: If a file is missing or damaged.

        Note:
            - Names may differ from the model's by `module.` or `_orig_mod.`, and a tied tensor needs only one
              of its names.
            - A peft adapter loads with `fallback` for the base model. Of several adapters it fills the one
              that its folder is named after, or else "default".
            - A missing non-persistent buffer keeps the model's value, so a model on `meta` needs `fallback`.
              A missing `num_batches_tracked` is zero.
            - Extra state from `get_extra_state` is not loaded, with a warning if it differs from the model's.
            - The model's loading hooks and Hugging Face's renaming of weights do not run. If a checkpoint
              needs them, load it into the model before `make_functional`.
        """
        return self._loader.load(source, prefix, fallback or {}, device)

    def _table(self) -> Table:
        trainable = self._loader.trainable
        entries = sorted(self._converted.inventory.entries.values(), key=lambda e: e.name not in trainable)
        parameters = sum(entry.is_parameter for entry in entries)
        parts = [
            self._converted.title,
            counted(parameters, "parameter"),
            counted(len(entries) - parameters, "buffer"),
        ]
        parts += [
            f"{name}={'...' if name == 'key' else repr(value)}"
            for name, value in vars(self._options).items()
            if value is not None
        ]
        places = ["params" if entry.name in trainable else "frozen" for entry in entries]
        rows = [
            (entry.name, str(tuple(entry.shape)), place + ("" if entry.is_parameter else ", a buffer"))
            for entry, place in zip(entries, places, strict=True)
        ]
        sizes = collections.Counter[str]()
        for entry, place in zip(entries, places, strict=True):
            sizes[place] += math.prod(entry.shape)
        footer = f"{counted(sizes['params'], 'value')} in params, {sizes['frozen']:,} in frozen"
        return Table(f"Apply({', '.join(parts)})", ("name", "shape", "in"), rows, footer, limit=12)


def loader_of(apply: Apply) -> Loader:
    return apply._loader
