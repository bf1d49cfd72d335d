"""Run the notebooks, and fail on an error or an unexpected FgradWarning.

A cell that means to warn has the tag "warns", and one that means to raise has "raises-exception".
Such a cell fails if it does not.
"""

import argparse
import itertools
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

HERE = Path(__file__).resolve().parent
CELL_SECONDS = 900
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# Python prints "file:line: Category: message", and then the line of source, indented.
WARNING = re.compile(r"\bFgradWarning: .*\n")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
CELL_FILE = re.compile(r"[^\s\"'(>]*ipykernel_\d+[/\\]\d+\.py")


def execute(notebook):
    """Fill in the outputs, in a kernel of this interpreter that ignores the user's IPython profile."""
    with tempfile.TemporaryDirectory() as scratch:
        # With no folders to search, "python3" is the ipykernel beside this interpreter.
        manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        manager.connection_file = str(Path(scratch, "kernel.json"))
        if os.name == "posix":
            manager.transport = "ipc"
        # One thread unless told otherwise: the number of threads changes the rounding.
        env = {"OMP_NUM_THREADS": "1", **os.environ, "IPYTHONDIR": scratch}
        for name in ["MPLBACKEND", "PYTHONWARNINGS"]:  # they would hide figures and warnings
            env.pop(name, None)
        client = NotebookClient(notebook, manager, timeout=CELL_SECONDS, record_timing=False)
        client.execute(env=env, cwd=str(HERE), cleanup_kc=True)


def is_stderr(output):
    return output.output_type == "stream" and output.name == "stderr"


def warnings_of(cell):
    return WARNING.findall("".join(output.text for output in cell.outputs if is_stderr(output)))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def surprises(notebook):
    """Where a cell's warnings and errors disagree with its tags."""
    for cell in code_cells(notebook):
        where, tags = f"In [{cell.execution_count}]", cell.metadata.get("tags", [])
        if "warns" not in tags:
            yield from (f"{where}: {warning.strip()}" for warning in warnings_of(cell))
        elif not warnings_of(cell):
            yield f'{where} has the tag "warns", but gave no FgradWarning'
        if "raises-exception" in tags and all(output.output_type != "error" for output in cell.outputs):
            yield f'{where} has the tag "raises-exception", but raised nothing'


def without_paths(text):
    text = CELL_FILE.sub("<cell>", text)
    for folder, short in [(sys.prefix, "<env>"), (HERE.parent, "."), (Path.home(), "~")]:
        text = re.sub(rf"(?<![\w./]){re.escape(str(folder))}(?=[/\\])", short, text)
    return text


def tidy_outputs(cell):
    """What a reader should see: fgrad's warnings, but no other stderr, bars, tracebacks or paths."""
    kept = []
    if warnings := warnings_of(cell):
        kept.append(nbformat.v4.new_output("stream", name="stderr", text="".join(warnings)))
    for output in cell.outputs:
        if is_stderr(output) or "application/vnd.jupyter.widget-view+json" in output.get("data", {}):
            continue
        if output.output_type == "stream" and kept and kept[-1].get("name") == "stdout":
            kept[-1].text += output.text  # where a stream is cut depends on timing
        else:
            kept.append(output)

    for output in kept:
        if output.output_type == "stream":
            output.text = without_paths(re.sub(r".*\r(?!\n)", "", output.text))
        elif output.output_type == "error":
            output.evalue = without_paths(output.evalue)
            output.traceback = [f"{output.ename}: {output.evalue}"]
        else:
            for kind in output.data.keys() & {"text/plain", "text/html"}:
                output.data[kind] = without_paths(output.data[kind])
    return kept


def store(notebook, path):
    notebook.metadata = nbformat.from_dict(METADATA)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata.pop("execution", None)
    for cell in code_cells(notebook):
        cell.outputs = tidy_outputs(cell)
    notebook.nbformat_minor = max(notebook.nbformat_minor, 5)  # the first with cell ids
    nbformat.write(notebook, path)


def run(path, should_store):
    """Run one notebook, report on it, and return whether it passed."""
    notebook = nbformat.read(path, as_version=4)
    start = time.perf_counter()
    try:
        execute(notebook)
        problems = list(surprises(notebook))
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        problems = [COLOUR.sub("", str(error))]
    seconds = time.perf_counter() - start

    verdict = "FAILED" if problems else "ok"
    print(f"{path.name:<28} {verdict:<6} {seconds:4.0f} s", flush=True)
    for problem in problems:
        print(problem, file=sys.stderr)
    if should_store and not problems:
        store(notebook, path)
    return not problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="paths, or parts of names such as 2 or fishr (default: all)")
    parser.add_argument("--store", action="store_true", help="write back the outputs of those that pass")
    arguments = parser.parse_args()

    available = sorted(HERE.glob("*.ipynb"))
    chosen = [] if arguments.names else available
    for name in arguments.names:
        matches = [Path(name)] if Path(name).is_file() else [path for path in available if name in path.name]
        if not matches:
            parser.error(f"{name!r} matches none of: {', '.join(path.stem for path in available)}")
        chosen += matches
    # Each kernel has one thread. The later notebooks are the longest, so they start first.
    with ProcessPoolExecutor(2) as pool:
        passed = list(pool.map(run, reversed(dict.fromkeys(chosen)), itertools.repeat(arguments.store)))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
