"""The entry point of the `kvrelay` command, and of every process that a server starts.

The server's packages have generic names such as `common` and `engine`, so they are installed in a
private folder and not in site-packages. Only `main` puts that folder on `sys.path`: an application
that imports `kvrelay` keeps those names for itself.
"""

import pkgutil
import sys
from pathlib import Path

# setup.py reads these two, so this module may import only the standard library.
PRIVATE_FOLDER = "_server"
SERVER_PACKAGES = (
    "cli",
    "common",
    "decode_server",
    "engine",
    "kv_transfer",
    "load_balancer",
    "prefill_server",
    "serving",
)

GRAMMAR_SANDBOX = "--grammar-sandbox"  # as the only argument, runs that process and not the CLI
NO_SERVER = (
    "this is kvrelay-client, which has no server and no command line; "
    "for those, uninstall it and install the full kvrelay distribution"
)


def server_folder() -> Path | None:
    """The folder that holds the server's packages, or None if only the client is installed."""
    package = Path(__file__).parent
    for folder in (package / PRIVATE_FOLDER, package.parent):  # an installed wheel, a checkout
        if all((folder / name / "__init__.py").is_file() for name in SERVER_PACKAGES):
            return folder
    return None


def kvrelay_command(*arguments: str) -> list[str]:
    """The command line of a child process. -P keeps the working folder off its `sys.path`."""
    return [sys.executable, "-P", "-m", "kvrelay", *arguments]


def main() -> None:
    if not (folder := server_folder()):
        sys.exit(f"Error: {NO_SERVER}")
    sys.path.insert(0, str(folder))  # ahead of any `common` in PYTHONPATH or the working folder
    if sys.argv[1:] == [GRAMMAR_SANDBOX]:
        pkgutil.resolve_name("engine.structured_output.sandbox:main")()
    else:
        pkgutil.resolve_name("cli.main:main")(prog_name="kvrelay")
