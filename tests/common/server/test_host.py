import pytest

from common.server.host import Host
from common.settings import ServerSettings


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "0.0.0.0", "::", "127.example"])
async def test_beyond_loopback_administration_needs_a_key_or_a_flag_and_no_key_is_a_warning(
    host, monkeypatch, caplog
):
    def make(admin):
        (made := Host(ServerSettings(host, admin=admin), {"role": "prefill"}))._warn_if_open()
        return made

    loopback = host in ("127.0.0.1", "localhost", "::1")
    assert [make(admin).offers_admin for admin in ("auto", "on", "off")] == [loopback, True, False]
    assert ("without authentication" in caplog.text) != loopback
    caplog.clear()
    monkeypatch.setenv("KVRELAY_ADMIN_KEY", "one")
    monkeypatch.setenv("KVRELAY_API_KEY", "two")
    assert make("auto").offers_admin
    assert not caplog.text
