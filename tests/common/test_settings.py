import pytest

from common.settings import ServerSettings


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "0.0.0.0", "::", "127.example"])
def test_administration_is_offered_beyond_loopback_only_on_request(host):
    offers = [ServerSettings(host, admin=admin).offers_admin for admin in ("auto", "on", "off")]
    assert offers == [host in ("127.0.0.1", "localhost", "::1"), True, False]
