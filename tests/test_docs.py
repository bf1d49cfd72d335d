"""The examples of the README and the manual run. `make docs` checks their links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_of(page):
    """The language and the text of each."""
    return re.findall(r"^```(.*)\n((?:.*\n)*?)```", page.read_text(), re.MULTILINE)


def code_of(page):
    return "\n".join(text for language, text in blocks_of(page) if language == "python")


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(compile(code_of(page), page, "exec"), names)
    assert "fgrad" in names


def test_no_example_hides_under_another_name():
    languages = {language for page in PAGES for language, _ in blocks_of(page) if language[:1] != "{"}
    assert languages <= {"python", "sh", "text"}
