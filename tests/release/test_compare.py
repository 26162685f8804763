"""The guard notices real breaks in a command or a module, and lets compatible changes through."""

import importlib.util
import itertools

import click
import pytest

from cli.main import main
from tests.release.compare import breaking_changes
from tests.release.flags import read_flags
from tests.release.json_keys import json_keys
from tests.release.python_api import describe_module
from tests.release.settings import Loader

FUNCTION = "def ask(prompt, count=1, *, timeout=None): ..."
DATACLASS = "import dataclasses\n@dataclasses.dataclass\nclass Answer:\n    text: str\n"
TYPED_DICT = "import typing\nclass Fields(typing.TypedDict, total=False):\n    seed: int\n"
ERROR = "class Busy(OSError):\n    def __init__(self): self.reason = 1\n"


@pytest.fixture
def python_breaks(tmp_path):
    """Gives a function that compares two versions of a module's source."""
    numbers = itertools.count()

    def read(source, recorded=()):
        (path := tmp_path / f"{next(numbers)}.py").write_text(source)
        spec = importlib.util.spec_from_file_location("api", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return {"python": describe_module(module, recorded)}

    def compare(before, after):
        recorded = read(before)
        return breaking_changes(recorded, read(after, recorded["python"]))

    return compare


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (FUNCTION, FUNCTION.replace("ask", "query"), "api.ask is gone"),
        (FUNCTION, FUNCTION.replace("count=1", "count=2"), "default of count was 1, is now 2"),
        (FUNCTION, FUNCTION.replace("*,", "*, model,"), "model is new and required"),
        (FUNCTION, FUNCTION.replace("count=1", "count"), "count is now required"),
        (FUNCTION, FUNCTION.replace("timeout", "deadline"), "timeout is gone"),
        (FUNCTION, FUNCTION.replace("count=1", "n=1, count=1"), "count has moved"),
        (FUNCTION, FUNCTION.replace("count=1, *", "*, count=1"), "is now keyword_only"),
        (FUNCTION, f"async {FUNCTION}", "is now 'async function'"),
        (DATACLASS, f"{DATACLASS}    seed: int", "seed is new and required"),
        (TYPED_DICT, TYPED_DICT.replace("seed", "salt"), "seed is gone"),
        (ERROR, ERROR.replace("OSError", "Exception"), "OSError is gone"),
        (ERROR, ERROR.replace("reason", "cause"), "api.Busy.reason is gone"),
    ],
    ids=itertools.count(),
)
def test_a_break_in_the_python_api_is_named(python_breaks, before, after, message):
    [found] = python_breaks(before, after)
    assert message in found


def test_the_python_api_may_grow_and_its_definitions_may_move(python_breaks):
    wider = "def ask(prompt, count=1, timeout=None, *, model=''): ...\ndef embed(text): ..."
    assert python_breaks(FUNCTION, wider) == []
    assert python_breaks(DATACLASS, f"{DATACLASS}    seed: int = 0") == []
    assert python_breaks("def dedent(text): ...", "from textwrap import dedent") == []


def program_with(*spellings, **changes):
    details = {"type": click.IntRange(1, 9), "default": 5, "envvar": "SIZE"} | changes
    option = click.Option(spellings or ["--size"], **details)
    return click.Group(commands=[click.Command("run", params=[option])])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (program_with("--count"), "kvrelay run --size is gone"),
        (program_with(default=6), "--size: default: was 5, is now 6"),
        (program_with(envvar="COUNT"), "--size: environment: SIZE is gone"),
        (program_with(type=click.IntRange(1, 8)), "--size: range: narrowed"),
        (program_with(type=click.IntRange(1, 9, min_open=True)), "--size: range: narrowed"),
        (program_with(required=True), "kvrelay run: required: --size is new"),
    ],
    ids=itertools.count(),
)
def test_a_break_in_a_flag_is_named(changed, message):
    [found] = breaking_changes(read_flags(program_with()), read_flags(changed))
    assert message in found


def test_a_flag_may_gain_a_spelling_a_variable_and_a_wider_range():
    wider = program_with("--count", "--size", envvar=["COUNT", "SIZE"], type=click.IntRange(min=0))
    assert breaking_changes(read_flags(program_with()), read_flags(wider)) == []


def test_a_settings_key_that_no_longer_has_an_effect_is_named(tmp_path, monkeypatch):
    def read():
        return {"settings keys": Loader(main, name="status", path=tmp_path / "a.toml").find_keys()}

    before = read()
    [watch] = [param for param in main.commands["status"].params if "--watch" in param.opts]
    monkeypatch.setattr(watch, "callback", lambda *_: False)
    assert breaking_changes(before, read()) == ["settings keys: [status] watch is gone"]


def test_a_json_key_may_be_added_but_not_removed_or_retyped():
    def compare(*documents):
        return breaking_changes(*({"json": {"out": {"keys": json_keys(it)}}} for it in documents))

    before = {"runs": [{"level": 1, "error": None}]}
    assert compare(before, {"runs": [{"level": 0.5, "error": "late", "new": 1}]}) == []
    assert compare(before, {"runs": [{"level": "1"}]}) == [
        "json: out: keys: runs[].error is gone",
        "json: out: keys: runs[].level was of type number, is now string",
    ]
