"""Builds the API reference in `build/api`, from the modules that export names."""

import warnings
from pathlib import Path

import pdoc

from .surface import ROOT, public_modules

if __name__ == "__main__":
    for module in public_modules():
        vars(module).update({name: getattr(module, name) for name in module.__all__})  # Some are imported on first use.
    warnings.filterwarnings("error", "Found .* but it does not resolve")
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*(each.__name__ for each in public_modules()), output_directory=Path(ROOT, "build/api"))
