"""Sphinx settings. Build with ``sphinx-build -W doc doc/_build``."""

from sphinx_gallery.sorting import ExplicitOrder

import skxai

project = "skxai"
copyright = "the skxai developers"
release = skxai.__version__

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]
html_theme = "furo"
html_title = "skxai"
default_role = "literal"

myst_heading_anchors = 3
autodoc_typehints = "none"
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "within_subsection_order": ExplicitOrder(["plot_quickstart.py", "*"]),
    "capture_repr": (),
    "download_all_examples": False,
    "write_computation_times": False,
}
