import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli.flags import parse, to_arguments
from cli.main import main
from common.settings import EngineSettings, PrefillSettings, ServerSettings
from tests.cli.saving import SAVED

BOTH_ROLES = """\
kv-blocks = 64
block_size = 8
fallback = true
max-wait = 5

[prefill]
decode = "a:1"
kv_blocks = 32

[decode]
port = 7
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the values that a command would run with, or else its error message."""
    monkeypatch.chdir(tmp_path)

    def run(text, name, *flags, **variables):
        Path("my.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        values = {}
        with monkeypatch.context() as patch:
            patch.setattr(main.commands[name], "callback", values.update)
            environment = {f"KVRELAY_{key}": it for key, it in variables.items()}
            config = [] if "CONFIG" in variables else ["--config=my.toml"]
            result = CliRunner().invoke(main, [name, *flags, *config], env=environment)
        assert result.exit_code == (0 if values else 2), result.exception
        return values or result.output

    return run


def test_one_file_serves_both_roles(run):
    prefill, decode = run(BOTH_ROLES, "prefill"), run(BOTH_ROLES, "decode", CONFIG="my.toml")
    assert [prefill[it] for it in ("kv_blocks", "port", "decode")] == [32, 50051, "a:1"]
    assert [decode[it] for it in ("kv_blocks", "port", "block_size")] == [64, 7, 8]


@pytest.mark.parametrize("name", main.commands)
def test_every_command_takes_the_file(run, name):
    assert isinstance(run(BOTH_ROLES, name), dict)


def test_flags_win_over_the_environment_and_that_over_the_file(run):
    assert run(BOTH_ROLES, "up", KV_BLOCKS="2")["kv_blocks"] == 2
    assert run(BOTH_ROLES, "up", "--kv-blocks=1", KV_BLOCKS="2")["kv_blocks"] == 1
    assert run("port = 0", "status", "--port=9")["port"] == 9


@pytest.mark.parametrize(("name", "key"), [("up", "fallback"), ("status", "watch")])
def test_a_switch_that_the_file_sets_can_be_turned_off(run, name, key):
    text = f"{key} = true"
    assert run(text, name)[key] is True
    assert run(text, name, f"--no-{key}")[key] is False
    for off in ("0", "false"):
        assert run(text, name, **{key.upper(): off})[key] is False


def test_the_flags_that_up_gives_a_child_carry_the_resolved_settings(run):
    kinds = EngineSettings, ServerSettings, PrefillSettings
    values = run(BOTH_ROLES + "[up]\nphases = true", "up", FALLBACK="0")
    settings = [parse(kind, values) for kind in kinds]
    child = run("", "prefill", *to_arguments(*settings), FALLBACK="1")
    assert [parse(kind, child) for kind in kinds] == settings
    assert (child["kv_blocks"], child["phases"], child["fallback"]) == (64, True, False)


def test_lists_and_single_values_are_both_taken(run):
    assert run('stop = "a b"', "chat")["stop"] == ("a b",)
    assert run('stop = ["a", "b"]', "chat")["stop"] == ("a", "b")
    values = run('rate = [1, 2.5]\nspeed = 2\nprompt-tokens = "8-9"', "bench")
    assert (values["rate"], values["speed"]) == ([1, 2.5], [2])
    assert values["prompt_tokens"] == range(8, 10)


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_the_file_gives_the_same_settings_however_it_was_saved(run, saved):
    assert run(saved(BOTH_ROLES), "prefill") == run(BOTH_ROLES, "prefill")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_blcks = 1", "unknown key kv_blcks; did you mean kv-blocks?"),
        ("[prefil]", "unknown table [prefil]; did you mean prefill?"),
        ("[xyz]", "the commands are up, serve, prefill"),
        ("[chat]\nsytem = ''", "unknown key sytem under [chat]; did you mean system?"),
        ("[decode]\nfallback = true", "it is a flag of up, serve, prefill"),
        ("supervised = true", "unknown key supervised"),
        ("config = 'other.toml'", "unknown key config"),
        ("api_key = 'secret'", "api-key-file"),
        ("kv-blocks = 1\nkv_blocks = 2", "the same setting"),
        ("port = 1.5", "port must be a whole number, not 1.5"),
        ("port = true", "port must be a whole number, not true"),
        ("[prefill]\nport = '80'", 'prefill.port must be a whole number, not "80"'),
        ("max-wait = true", "max-wait must be a number"),
        ("fallback = 1", "fallback must be true or false"),
        ("model = 2024-01-01", "model must be a string"),
        ("admin = true", 'one of "auto", "on", "off"'),
        ("lora = [1]", "a list of strings"),
        ("[prefill]\nport = 70000", "prefill.port in my.toml: 70000 is not in the range"),
        ("max_wait = nan", "max_wait in my.toml"),
        ("dtype = 'int3'", "dtype in my.toml"),
        ("\nport =\n", "line 2"),
        (b"\n# \xe9", "line 2 is not valid UTF-8"),
        ("decode = 'a:1'\n[decode]\n", "the key decode goes under [prefill]"),
    ],
)
def test_a_mistake_is_named_with_its_file(run, text, message):
    error = run(text, "prefill")
    assert message in error
    assert "my.toml" in error


@pytest.mark.parametrize("name", ["prefill", "doctor"])
def test_bad_targets_name_where_they_were_set(tmp_path, monkeypatch, name):
    monkeypatch.setattr("common.observability.logs.configure", lambda *_, **__: None)
    (path := tmp_path / "my.toml").write_text("decode = 'nowhere'")
    assert f"decode in {path}: " in CliRunner().invoke(main, [name, f"--config={path}"]).output
    assert "--decode: 'x'" in CliRunner().invoke(main, [name, "--decode=x"]).output


def test_a_missing_file_is_an_error_but_does_not_hide_the_help(run):
    assert "gone.toml: cannot read it" in run("", "status", CONFIG="gone.toml")
    assert not CliRunner().invoke(main, ["up", "-h"], env={"KVRELAY_CONFIG": "gone"}).exit_code


def test_a_flag_overrules_a_conflicting_key_in_the_file(tmp_path, client):
    (path := tmp_path / "my.toml").write_text("input = 'gone'\nsystem = 'Hi'\nconcurrency = 2")
    assert CliRunner().invoke(main, ["generate", "a", "--raw", f"--config={path}"]).output == "A\n"
    result = CliRunner().invoke(main, ["bench", "no target", "--rate=1", f"--config={path}"])
    assert "not host:port" in result.output


@pytest.mark.parametrize("name", main.commands)
def test_the_manuals_file_is_valid(run, name):
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    assert isinstance(run(re.search(r"```toml\n(.*?)```", page, re.S)[1], name), dict)
