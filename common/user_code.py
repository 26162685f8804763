"""Loads a user's function or class, which a flag names as `module:name` or `FILE.py:name`."""

import hashlib
import importlib.util
import operator
import pkgutil
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import StartupError
from kvrelay._entry import SERVER_PACKAGES


def load_object(target: str, *, flag: str, form: str) -> Any:
    """An error begins with `flag`, and may suggest the `form` that names a file."""
    try:
        return _resolve(target, form)
    except (Exception, SystemExit) as error:  # A script may call sys.exit as it is imported.
        raise StartupError(f"{flag}: cannot load {target} ({describe_error(error)})") from None


def _resolve(target: str, form: str) -> Any:
    file, _, name = target.rpartition(":")
    if file.endswith(".py"):
        return operator.attrgetter(name)(_import_file(Path(file).expanduser().resolve()))
    if (package := re.split("[.:]", target)[0]) in SERVER_PACKAGES:
        raise StartupError(
            f"in a server, {package} is kvrelay's own package; name your file instead, as {form}"
        )
    return pkgutil.resolve_name(target)


def _import_file(path: Path) -> ModuleType:
    """Runs a file once, under a module name of its own, so that it may be called `common.py`."""
    if not path.is_file():
        raise StartupError(f"there is no file {path}")
    name = f"user_code_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        # The file can import the modules beside it. They come last, so they shadow nothing.
        sys.path.append(str(path.parent))
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec
        # Registered before it runs, because dataclasses look their module up there.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def describe_error(error: BaseException) -> str:
    if isinstance(error, StartupError):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    if (
        isinstance(error, ImportError)
        and (package := (error.name or "").partition(".")[0]) in SERVER_PACKAGES
    ):
        return f"{cause}; in a server, {package} is kvrelay's own package, so rename yours"
    return cause
