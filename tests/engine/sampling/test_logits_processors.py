import sys

import pytest

from common.errors import StartupError
from engine.sampling.logits_processors import load_processors

TWO_FUNCTIONS = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Counter:
    calls: int = 0

COUNTER = Counter()

def first(logits, rows):
    COUNTER.calls += 1

def second(logits, rows):
    return COUNTER.calls
"""


@pytest.fixture(autouse=True)
def in_a_users_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", ["mine.py", "common.py", "engine.py", "json.py", "a: b.v2.py"])
def test_a_file_of_any_name_runs_once_however_its_path_is_spelled(tmp_path, name):
    (tmp_path / name).write_text(TWO_FUNCTIONS)
    modules = dict(sys.modules)
    flags = [f"a={name}:first", f"b=~/{name}:first", f"c={tmp_path / name}:second"]
    processors = load_processors(flags)
    processors["a"](None, [])
    processors["b"](None, [])
    assert processors["c"](None, []) == 2
    assert all(sys.modules[name] is module for name, module in modules.items())


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(f"def which(): return {folder!r}")
    processors = load_processors(["a=a/mine.py:which", "b=b/mine.py:which"])
    assert [which() for which in processors.values()] == ["a", "b"]


def test_a_file_imports_the_modules_beside_it(tmp_path):
    (tmp_path / "banned_words.py").write_text("def words(): return ['no']")
    (tmp_path / "mine.py").write_text("from banned_words import words")
    assert load_processors(["a=mine.py:words"])["a"]() == ["no"]


@pytest.mark.parametrize(
    ("flag", "source", "message"),
    [
        ("a=missing.py:f", "", r"there is no file /.*/missing\.py"),
        ("a=mine.py:f", "", "has no attribute 'f'"),
        ("a=mine.py:f", "f = 3", "mine.py:f is not a function"),
        ("a=mine.py:f", "def f(", "SyntaxError"),
        ("a=mine.py:f", "raise SystemExit(2)", "SystemExit: 2"),
        ("a=mine.py:f", "from common.util import f", "common is kvrelay's own package"),
        ("a=mine.py", "", "NAME=FILE.py:function"),
        ("mine.py:f", "", "NAME=FILE.py:function"),
        ("a=common.util:f", "", "common is kvrelay's own package.*NAME=FILE.py:function"),
        ("a=engine:f", "", "engine is kvrelay's own package.*NAME=FILE.py:function"),
        ("a=no_such_module:f", "", "No module named 'no_such_module'"),
    ],
)
def test_a_processor_that_cannot_load_says_why(tmp_path, flag, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(StartupError, match=message):
        load_processors([flag])
