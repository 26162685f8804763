import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from cli.flags import TOPIC_OF
from cli.main import main

HEAVY = {"aiohttp", "asyncio", "google.protobuf", "grpc", "numpy", "rich", "torch", "transformers"}
ALL_HELP = """
import sys
from cli.main import main
for arguments in [["--version"], ["--help"], *([name, "--help"] for name in main.commands)]:
    assert main(arguments, standalone_mode=False) == 0
print(*sys.modules, file=sys.stderr)
"""


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-c", ALL_HELP], capture_output=True, check=True)
    assert not HEAVY & set(result.stderr.decode().split())


@pytest.mark.parametrize("name", main.commands)
def test_help_shows_every_flag_under_headings(name):
    text = CliRunner().invoke(main, [name, "--help"]).output
    assert sum(line.endswith(":") and line[0] != " " for line in text.splitlines()) > 2
    shown = [it.opts[0] for it in main.commands[name].params if not getattr(it, "hidden", True)]
    assert "--config" in shown
    assert all(re.search(rf"\n  (-\w, )?{flag} ", text) for flag in shown)
    assert f"\n  {name} " in CliRunner().invoke(main, ["--help"]).output


def test_topics_name_only_settings_that_exist():
    assert set(TOPIC_OF) <= {it.name for command in main.commands.values() for it in command.params}


def test_the_version_is_the_packages():
    assert version("kvrelay") in CliRunner().invoke(main, ["--version"]).output
