"""Writes docs/api.md from the docstrings: `python docs/make_api.py`.

It parses the source and imports nothing, so the text depends on no version of Python or torch.
"""

import ast
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = (
    "fgrad",
    "fgrad.nn",
    "fgrad.tree",
    "fgrad.random",
    "fgrad.optim",
    "fgrad.debug",
    "fgrad.curvature",
    "fgrad.influence",
    "fgrad.influence.evaluate",
    "fgrad.io",
    "fgrad.plot",
)
INTRODUCTION = """\
# API reference

Generated from the docstrings by `docs/make_api.py`. The examples assume `import torch, fgrad`."""

Definition = ast.FunctionDef | ast.ClassDef


@functools.cache
def parsed(module: str) -> ast.Module:
    path = ROOT.joinpath(*module.split("."))
    file = path.with_suffix(".py") if path.with_suffix(".py").exists() else path / "__init__.py"
    return ast.parse(file.read_text(encoding="utf-8"))


def exports(module: str) -> list[str]:
    """Its `__all__`, without the submodules."""
    for node in parsed(module).body:
        match node:
            case ast.Assign([ast.Name("__all__")], names):
                return [name for name in ast.literal_eval(names) if f"{module}.{name}" not in MODULES]
    raise LookupError(f"{module} has no __all__.")


def find(module: str, name: str) -> tuple[str, Definition] | None:
    """The module that defines a name, and the definition. None if it comes from outside fgrad."""
    for node in reversed(parsed(module).body):  # an implementation follows its overloads
        if isinstance(node, Definition) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("fgrad"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(node.module, alias.name)
    return None


def methods(module: str, cls: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    """Its own, then those that it inherits."""
    found = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}
    for base in cls.bases:
        name = ast.unparse(base).partition("[")[0]
        if (parent := find(module, name)) and isinstance(parent[1], ast.ClassDef):
            found |= {key: node for key, node in methods(*parent).items() if key not in found}
    return found


def signature(function: ast.FunctionDef, is_method: bool = False) -> str:
    """Without annotations. A property has none."""
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return ""
    parameters = ast.parse(f"def _({ast.unparse(function.args)}): ...").body[0].args
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = ast.unparse(parameters).replace("'", '"')
    return "({})".format(re.sub(r"^(self|cls)(, /)?(, |$)", "", text) if is_method else text)


def constructor(module: str, cls: ast.ClassDef) -> str:
    """A named tuple's fields, or the arguments of a class whose example constructs it."""
    if "NamedTuple" in map(ast.unparse, cls.bases):
        fields = [ast.unparse(node.target) for node in cls.body if isinstance(node, ast.AnnAssign)]
        return f"({', '.join(fields)})"
    init = methods(module, cls).get("__init__")
    is_constructed = re.search(rf">>> .*\b{cls.name}\(", ast.get_docstring(cls) or "")
    return signature(init, is_method=True) if init and is_constructed else ""


def entry(heading: str, call: str, node: Definition) -> Iterator[str]:
    yield heading
    if call:
        yield f"`{node.name}{call}`"
    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
        yield f"```pycon\n{paragraph}\n```" if paragraph.startswith(">>>") else paragraph


def entries(name: str, module: str, node: Definition) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        yield from entry(f"### {name}", signature(node), node)
        return
    yield from entry(f"### {name}", constructor(module, node), node)
    for method in methods(module, node).values():
        if not method.name.startswith("_"):
            yield from entry(f"#### {node.name}.{method.name}", signature(method, is_method=True), method)


def new_anchor(heading: str, taken: Collection[str]) -> str:
    """As GitHub makes them. `Index` and `index` differ only by a number."""
    anchor = heading.replace(".", "").lower()
    return f"{anchor}-1" if anchor in taken else anchor


def render() -> str:
    """Something that is exported twice is described where it comes first."""
    contents, body = ["| Module | Names |", "|---|---|"], []
    anchors: dict[Definition, str] = {}
    for module in MODULES:
        links, section = [], []
        for name in sorted(exports(module), key=lambda name: (name.lower(), name)):
            if (found := find(module, name)) is None:
                raise LookupError(f"{module}.{name} is no function or class of fgrad.")
            if found[1] not in anchors:
                anchors[found[1]] = new_anchor(f"{module}.{name}", anchors.values())
                section += entries(f"{module}.{name}", *found)
            links.append(f"[`{name}`](#{anchors[found[1]]})")
        contents.append(f"| `{module}` | {', '.join(links)} |")
        body += [f"## {module}", *section] if section else []
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
