import pytest

from tests.release.export import export_release


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_missing_git_history_skips_the_release_but_fails_in_ci(tmp_path, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "absent"))
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="git clone") as caught:
        export_release(tmp_path)
    assert caught.type is outcome.Exception
