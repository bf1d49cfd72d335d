"""Every public name is in the reference, with its arguments, its result and an example."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

PAGES = (Path(__file__).parents[1] / "docs/reference/api").glob("*.md")
MODULES = sorted(name for page in PAGES for name in re.findall(r"automodule:: (\S+)", page.read_text()))
_CODE = (property, functools.cached_property, classmethod, staticmethod)


def public_names(module):
    """Each export that is no module, and the methods and properties that fgrad gives its classes."""
    module = importlib.import_module(module)
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield name, value
        for cls in value.__mro__ if inspect.isclass(value) else ():
            for member, attribute in vars(cls).items() if cls.__module__.startswith("fgrad") else ():
                if (inspect.isfunction(attribute) or isinstance(attribute, _CODE)) and member[0] != "_":
                    yield f"{name}.{member}", attribute


def described_arguments(value):
    section = re.search(r"^Args:\n((?: .*\n?|\n(?= ))+)", inspect.cleandoc(value.__doc__), re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


def faults(name, value):
    value = getattr(value, "__func__", value)
    is_constructed = inspect.isclass(value) and re.search(rf">>> .*\b{name}\(", value.__doc__)
    if inspect.isfunction(value) or (is_constructed and not issubclass(value, (tuple, BaseException))):
        signature = inspect.signature(value)
        arguments = [each for each in signature.parameters if "." not in name or each not in ("self", "cls")]
        if described_arguments(value) != arguments:
            yield f"{name} takes {arguments}, but its Args are {described_arguments(value)}"
        gives_nothing = signature.return_annotation in (None, "None", "Iterator[None]") or is_constructed
        if not (gives_nothing or "Returns:" in value.__doc__):
            yield f"{name} has no Returns"


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_an_example(module):
    assert [name for name, value in public_names(module) if ">>> " not in (value.__doc__ or "")] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_function_names_its_arguments_and_its_result(module):
    assert [fault for pair in public_names(module) for fault in faults(*pair)] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_module_has_a_page(module):
    exports = importlib.import_module(module)
    inner = [value.__name__ for name in exports.__all__ if inspect.ismodule(value := getattr(exports, name))]
    assert set(inner) <= set(MODULES)
