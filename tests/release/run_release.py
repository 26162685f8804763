"""Runs a program on an exported release, and refuses if it would import other code.

Usage: PYTHONPATH=EXPORT python -P run_release.py EXPORT PROGRAM [ARGUMENT...]

PROGRAM is a Python script, or the `kvrelay` command. The installed command belongs to the checkout,
so the release's own entry point runs in its place.
"""

import importlib
import runpy
import sys
from pathlib import Path


def require_packages_from(export):
    """A package's modules load from its own folder, so checking the packages covers them all."""
    packages = [path.parent.name for path in export.glob("*/__init__.py")]
    if "kvrelay" not in packages:
        sys.exit(f"{export} is not an export of kvrelay")
    for name in sorted(packages):
        origin = Path(importlib.import_module(name).__file__).resolve()
        if not origin.is_relative_to(export):
            sys.exit(f"{name} comes from {origin}, not from the release")


if __name__ == "__main__":
    require_packages_from(Path(sys.argv[1]).resolve())
    del sys.argv[:2]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module("cli.main", run_name="__main__")
