"""Building all kernels of a graph together. Inductor runs the C++ compiler once for each."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

_SHARE = 40_000  # characters of C++ that are worth another process
_MOST_PROCESSES = min(os.cpu_count() or 1, 8)

# With Inductor's headers, which take seconds to read unless they are precompiled.
_HEADER = """
#include <Python.h>
#include <utility>
#include <torch/csrc/inductor/cpp_prefix.h>

static void* (*data_of)(PyObject*);

template <typename... Pointer, size_t... n>
static void run(void (*kernel)(Pointer...), PyObject* const* tensors, std::index_sequence<n...>) {
    kernel(static_cast<Pointer>(data_of(tensors[n]))...);
}

template <typename... Pointer>
static constexpr size_t arity(void (*)(Pointer...)) { return sizeof...(Pointer); }

template <auto kernel>
static PyObject* call(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
    try {
        if (count != arity(kernel)) throw std::runtime_error("A kernel got a wrong number of tensors.");
        run(kernel, tensors, std::make_index_sequence<arity(kernel)>());
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
        return nullptr;
    }
    Py_RETURN_NONE;
}
"""
_EXPORTS = """
static PyMethodDef methods[] = {%s {}};

extern "C" int export_kernels(PyObject* module, void* (*accessor)(PyObject*)) {
    data_of = accessor;
    return PyModule_AddFunctions(module, methods);
}
"""

_precompiling: dict[Path, Future[None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_precompiling.clear)  # their threads are gone


class Compiler:
    """With Inductor's flags. It starts to precompile the header in `folder` at once, if that is not there."""

    def __init__(self, folder: Path, machine: str) -> None:
        from torch._inductor.cpp_builder import CppTorchOptions
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        options = CppTorchOptions(vec_isa=pick_vec_isa(), warning_all=False)
        self._command = [
            *shlex.split(options.get_compiler()),
            *(f"-D{name.strip()}" for name in options.get_definitions() if name),
            *(f"-I{path}" for path in options.get_include_dirs()),
            *_flags(flag for flag in options.get_cflags() if flag not in ("g1", "shared")),
            *shlex.split(" ".join(options.get_passthrough_args())),
        ]
        self._linking = [
            "-shared",
            *_flags(options.get_ldflags()),
            *(f"-L{path}" for path in options.get_libraries_dirs()),
            *_libraries(options.get_libraries()),
        ]
        program = os.stat(shutil.which(self._command[0]) or self._command[0])
        identity = repr((self._command, program.st_size, program.st_mtime, machine, _HEADER))
        self._folder = folder
        self._header = folder / f"{hashlib.sha256(identity.encode()).hexdigest()}.h"
        self._precompiled = self._header.with_suffix(".h.gch")
        if not self._header.exists() or self._header.read_bytes() != _HEADER.encode():
            with self._scratch() as scratch:
                (scratch / "header").write_text(_HEADER)
                os.replace(scratch / "header", self._header)
        try:
            os.utime(self._precompiled)  # the least recently used files are deleted first
        except FileNotFoundError:
            if self._header not in _precompiling or _precompiling[self._header].done():
                _precompiling[self._header] = ThreadPoolExecutor(1).submit(self._precompile)

    def start(self, kernels: dict[str, str]) -> Iterator[bytes]:
        """Builds in the background. The result waits for each shared library, and gives it for `load`."""
        count = min(sum(map(len, kernels.values())) // _SHARE + 1, len(kernels), _MOST_PROCESSES)
        by_size = sorted(kernels.items(), key=lambda item: len(item[1]))
        sources = [_joined(dict(by_size[n::count])) for n in range(count)]
        return ThreadPoolExecutor(_MOST_PROCESSES).map(self._library, sources)

    def _library(self, source: str) -> bytes:
        if self._header in _precompiling:
            _precompiling[self._header].exception()  # waits. The plain header will do if it has failed
        with self._scratch() as scratch:
            file, library = scratch / "kernels.cpp", scratch / "kernels.so"
            file.write_text(source)
            try:
                self._run("-include", self._header, file, "-o", library, *self._linking)
            except RuntimeError:  # the precompiled header may be damaged
                file.write_text(_HEADER + source)
                self._run(file, "-o", library, *self._linking)
                self._precompiled.unlink(missing_ok=True)
            return library.read_bytes()

    def _precompile(self) -> None:
        with self._scratch() as scratch:
            self._run("-x", "c++-header", self._header, "-o", scratch / "header")
            os.replace(scratch / "header", self._precompiled)

    def _run(self, *arguments: str | Path) -> None:
        done = subprocess.run([*self._command, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"The C++ compiler failed: {done.stderr[-2000:]}")

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            yield Path(name)


def load(library: bytes, folder: Path) -> dict[str, Any]:
    """The kernels by name. The library passes through `folder`, since /tmp may forbid running code."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".so") as file:
        file.write(library)
        file.flush()
        export = ctypes.PyDLL(file.name).export_kernels
    module = type(os)("kernels")
    accessor = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    export(ctypes.py_object(module), ctypes.c_void_p(accessor))
    return {name: kernel for name, kernel in vars(module).items() if not name.startswith("__")}


def _flags(flags: Any) -> list[str]:
    return [word for flag in flags for word in shlex.split(f"-{flag}")]


def _libraries(names: list[str]) -> list[str]:
    if sys.platform != "linux" or "torch" not in names:
        return [f"-l{name}" for name in names]
    # The linker is slow to read torch's large libraries. The loader finds them through its small one.
    return ["-Wl,--no-as-needed", *(f"-l{name}" for name in names if not name.startswith("torch_"))]


def _joined(kernels: dict[str, str]) -> str:
    parts = [f"#define kernel {name}\n{code}\n#undef kernel\n" for name, code in kernels.items()]
    methods = "".join(f'{{"{name}", (PyCFunction)(void*)call<{name}>, METH_FASTCALL}},' for name in kernels)
    return "".join(parts) + _EXPORTS % methods
