"""The site. Its sources are the whole repository, so that each link also works in a clone."""

import inspect

import fgrad

project, release = "fgrad", fgrad.__version__
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "out"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # `make notebooks` runs them

default_role = "code"
autodoc_default_options = {"members": True, "inherited-members": "BaseException, tuple, dict"}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 100

html_theme = "furo"
html_title = "fgrad"
html_show_copyright = html_copy_source = False
html_extra_path = ["site/index.html"]
html_static_path = ["site/style.css"]
html_css_files = ["style.css"]
copybutton_exclude = ".gp, .go"  # prompts and outputs


def _signature(app, kind, name, value, options, signature, result):
    """Users construct only the classes that describe their arguments."""
    is_hidden = kind in ("class", "exception") and signature and "Args:" not in inspect.getdoc(value)
    return ("", None) if is_hidden else None


def _skip(app, kind, name, value, skip, options):
    """The fields of a named tuple are described by their class."""
    return True if str(value.__doc__).startswith("Alias for field") else None


def setup(app):
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-skip-member", _skip)
