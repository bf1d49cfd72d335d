"""What the constructors of a model's modules do to its parameters, as steps that can be taken again.

A constructor cannot be called again, since nothing keeps its arguments. So it is read. A call that sets
parameters, and takes only attributes of the module and constants, is repeated. Wherever a constructor may set
them in any other way, they become NaN: unknown, unless a later step sets them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fgrad._torch import modules
from fgrad.nn.statements import Constant, Name, Statement, statements, words_of

_IN_PLACE = frozenset(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_"))
_FILLS = frozenset(name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_"))
# Autograd refuses to write to a parameter without one of these.
_SIGNS = _FILLS | {"data", "detach", "no_grad", "inference_mode", "set_grad_enabled", "vector_to_parameters"}
_SIGNS |= {"load_state_dict", "from_pretrained", "deepcopy", "apply", "init", *modules.RESETS}
_DEPTH = 4  # of calls, below a constructor


class Step(NamedTuple):
    """`run` may set the parameters in `scope`. Without it, they are unknown, by a constructor of `owner`."""

    scope: nn.Module | Tensor
    run: Callable[[], object] | None
    owner: type


class Constructors:
    def __init__(self, model: nn.Module) -> None:
        self._classes = {type(module) for module in model.modules()}
        self._verdicts: dict[types.FunctionType, bool] = {}

    def steps(self, module: nn.Module, seen: set[int]) -> Iterator[Step]:
        """Those of the submodules, then its own."""
        if id(module) in seen or next(module.parameters(), None) is None:
            return
        seen.add(id(module))
        for child in module.children():
            yield from self.steps(child, seen)
        own: list[Step] = []
        for cls in type(module).__mro__[-2::-1]:
            if cls.__module__.startswith("torch.nn.") or _is_pretrained_base(cls, module):
                own += _of_library(cls, module)
            elif not cls.__module__.startswith("peft.") and "__init__" in vars(cls):
                self._read(cls, module, own)
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if has_parameters and not own and (reset := modules.reset_of(module)):
            own.append(Step(module, reset, type(module)))
        yield from own

    def _read(self, cls: Any, module: nn.Module, own: list[Step]) -> None:
        function = inspect.unwrap(cls.__init__)
        if not isinstance(function, types.FunctionType):
            return
        names = _variables(function) | dict.fromkeys(function.__code__.co_varnames[:1], module)
        is_unguarded = function is not cls.__init__  # a decorator may have turned autograd off
        for statement in statements(function.__code__):
            found = [_value(operand, names, function) for operand in statement.operands]
            if statement.is_plain_call and _finishes_pretrained(statement, found[0], module):
                own += _pretrained(module, module) if statement.is_certain else [Step(module, None, cls)]
            elif statement.stored is not None and found and found[-1] is not module:
                own += self._assignment(statement, found, names, module, cls)
            elif self._may_write(statement.words, names, _DEPTH, is_unguarded) or self._calls_given(
                statement, found
            ):
                own += _writing(statement, found, names, module, cls)
            elif own and statement.stored is not None and statement.operations:
                # What is made after a step has not had that step.
                if isinstance(made := getattr(module, statement.stored, None), nn.Module):
                    own += [Step(made, None, type(made)), *self.steps(made, set())]
                elif isinstance(made, nn.Parameter) and any(step.run for step in own):
                    own.append(Step(made, None, cls))

    def _calls_given(self, statement: Statement, found: list[Any]) -> bool:
        """Whether it calls an initializer that the constructor was given, or has kept in an attribute."""
        if statement.operations[-2:] != ["CALL", "POP_TOP"] or not found:
            return False
        callee = statement.operands[0]
        if isinstance(callee, Name) and callee.is_local and found[0] is _UNKNOWN:
            is_given_parameters = any(isinstance(value, nn.Parameter) for value in found)
            return not callee.attributes or is_given_parameters or bool(statement.words & {"weight", "bias"})
        called = getattr(found[0], "__func__", found[0])
        return self._writes(called, _DEPTH) or self._writes(
            inspect.getattr_static(called, "__call__", None), _DEPTH
        )

    def _assignment(
        self, statement: Statement, found: list[Any], names: dict[str, Any], module: nn.Module, cls: type
    ) -> list[Step]:
        """To an attribute of something other than the module."""
        target, name = found[-1], statement.stored
        assert name is not None
        if not isinstance(target, nn.Module):
            is_hit = name in ("data", "weight", "bias") or self._may_write(statement.words, names, _DEPTH)
            return [Step(target if isinstance(target, Tensor) else module, None, cls)] if is_hit else []
        held = getattr(target, name, None)
        if not isinstance(held, nn.Parameter):
            is_hit = isinstance(held, nn.Module) and self._may_write(statement.words, names, _DEPTH)
            return [Step(held, None, cls)] if is_hit else []  # type: ignore[arg-type]
        if len(found) != 2 or statement.operations or not isinstance(found[0], nn.Parameter):
            return [Step(held, None, cls)]
        source = functools.partial(_read_now, statement.operands[0], names)
        return [Step(module, lambda: setattr(target, name, source()), cls)] if held is found[0] else []

    def _may_write(self, words: set[str], names: dict[str, Any], depth: int, unguarded: bool = False) -> bool:
        """Whether code with these words, or a function that it may call, may set a parameter."""
        if words & _SIGNS or (unguarded and words & _IN_PLACE):
            return True
        holders = [*self._classes, *(names[w] for w in words if isinstance(names.get(w), types.ModuleType))]
        words = words - {"forward"}  # It is named to find the shapes, or its signature.
        called = [names.get(word) for word in words]
        called += [inspect.getattr_static(holder, word, None) for holder in holders for word in words]
        return depth > 0 and any(self._writes(function, depth - 1) for function in called)

    def _writes(self, given: Any, depth: int) -> bool:
        if isinstance(given, staticmethod | classmethod | functools.partial):
            given = given.func if isinstance(given, functools.partial) else given.__func__
        if not isinstance(given, types.FunctionType) or given.__name__ == "__init__":
            return False
        function = inspect.unwrap(given)
        if not isinstance(function, types.FunctionType):
            return False
        if (function.__module__ or "").startswith("torch."):
            return function.__name__ in _SIGNS  # under another name
        if function not in self._verdicts:
            self._verdicts[function] = False  # it may call itself
            code = function.__code__
            self._verdicts[function] = any(
                statement.stored in ("weight", "bias") for statement in statements(code)
            ) or self._may_write(set(words_of(code)), _variables(function), depth, function is not given)
        return self._verdicts[function]


def _writing(
    statement: Statement, found: list[Any], names: dict[str, Any], module: nn.Module, cls: type
) -> list[Step]:
    """For a statement that may set parameters."""
    scopes: list[Any] = [value for value in found[:-1] if isinstance(value, nn.Module | nn.Parameter)]
    if statement.stored is not None:  # It makes one attribute, perhaps from others.
        scopes.append(getattr(module, statement.stored, None))
        scopes += [value.__self__ for value in found if isinstance(value, types.MethodType)]
        return [Step(scope, None, cls) for scope in scopes if isinstance(scope, nn.Module | nn.Parameter)]
    holder = getattr(found[0], "__self__", None) if found else None
    if isinstance(holder, nn.ModuleList | nn.Sequential) and found[0].__name__ == "append":
        return [Step(holder, None, cls)]
    is_own = any(isinstance(operand, Name) and operand.is_local for operand in statement.operands)
    if not (statement.is_plain_call and statement.is_certain and is_own) or any(v is _UNKNOWN for v in found):
        return [Step(module, None, cls)]

    def run() -> None:
        function, *values = (_read_now(operand, names) for operand in statement.operands)
        count = len(values) - len(statement.keywords)
        function(*values[:count], **dict(zip(statement.keywords, values[count:], strict=True)))

    return [Step(module, run, cls)]


_UNKNOWN = object()


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the closure, as far as the function names them."""
    code, known = function.__code__, function.__globals__
    names = {word: known[word] for word in words_of(code) if word in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet set
            names[name] = cell.cell_contents
    return names


def _value(operand: Name | Constant, names: dict[str, Any], function: types.FunctionType) -> Any:
    if isinstance(operand, Name) and operand.is_local and operand.root != function.__code__.co_varnames[0]:
        return _UNKNOWN
    try:
        return _read_now(operand, names)
    except (AttributeError, KeyError):
        return _UNKNOWN


def _read_now(operand: Name | Constant, names: dict[str, Any]) -> Any:
    if isinstance(operand, Constant):
        return operand.value
    return functools.reduce(getattr, operand.attributes, names[operand.root])


# ---------------------------------------------------------------- libraries


def _of_library(cls: type, module: nn.Module) -> Iterator[Step]:
    if not cls.__module__.startswith("torch.nn."):
        # The classes of transformers end their constructors with `post_init`, and the base class does not.
        if "__init__" in vars(cls) and "post_init" in set(words_of(inspect.unwrap(cls.__init__).__code__)):  # type: ignore[misc]
            yield from _pretrained(module, module)
    elif cls is nn.TransformerEncoder or cls is nn.TransformerDecoder:
        yield Step(module, functools.partial(_clone_first, module.layers), cls)
    elif any(name in vars(cls) for name in modules.RESETS):
        yield Step(module, modules.reset_of(module), cls)


def _clone_first(layers: Any) -> None:
    """torch fills these stacks with copies of one layer."""
    first = dict(layers[0].named_parameters())
    for layer in layers[1:]:
        for name, parameter in layer.named_parameters():
            if name in first and first[name].shape == parameter.shape:
                parameter.copy_(first[name])


def _is_pretrained(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def _is_pretrained_base(cls: type, module: nn.Module) -> bool:
    return cls.__module__.startswith("transformers.") and _is_pretrained(module)


def _finishes_pretrained(statement: Statement, called: Any, module: nn.Module) -> bool:
    is_own = getattr(called, "__self__", None) is module and _is_pretrained(module)
    return is_own and bool(statement.words & {"post_init", "init_weights"})


def _pretrained(model: Any, module: nn.Module) -> Iterator[Step]:
    """What `post_init` of a Hugging Face model does. Models inside it have had their own."""
    for child in module.children():
        if not _is_pretrained(child):
            yield from _pretrained(model, child)
    yield Step(module, functools.partial(modules.init_pretrained, model, module), type(model))
    if module is model:
        held = dict(model.named_parameters(remove_duplicate=False))
        for target, source in getattr(model, "all_tied_weights_keys", {}).items():
            if target in held and held[target] is held.get(source):
                yield Step(model, functools.partial(_tie, model, target, source), type(model))


def _tie(model: nn.Module, target: str, source: str) -> None:
    path, _, name = target.rpartition(".")
    setattr(model.get_submodule(path), name, model.get_parameter(source))
