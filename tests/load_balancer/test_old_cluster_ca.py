"""Python 3.13 checks X.509 strictly by default, and older clusters' CAs do not pass."""

import datetime
import ipaddress
import ssl

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from common.addresses import Address
from common.security.tls import ServerTls
from load_balancer.discovery import DiscoveryError
from load_balancer.kubernetes import EndpointSlices

PEM = serialization.Encoding.PEM


def write_old_certificates(folder, host):
    """A CA and a server's certificate, with no key identifiers and no key usage."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address(host))
    for name, subject_key, extension in (
        ("ca", ca_key, x509.BasicConstraints(ca=True, path_length=None)),
        ("server", key, x509.SubjectAlternativeName([address])),
    ):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=subject_key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - day,
            not_valid_after=now + day,
        ).add_extension(extension, critical=False)
        (folder / f"{name}.crt").write_bytes(
            builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM)
        )
    plain = serialization.NoEncryption()
    (folder / "key").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, plain))


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    def create(*arguments, default=ssl.create_default_context, **options):
        context = default(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create)


@pytest.mark.parametrize("fault", ["", "another CA", "another host"])
async def test_an_old_ca_is_accepted_and_the_server_is_still_verified(tmp_path, fault):
    async def answer(request):
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})

    write_old_certificates(tmp_path, "127.0.0.2" if fault == "another host" else "127.0.0.1")
    tls = ServerTls(str(tmp_path / "server.crt"), str(tmp_path / "key"), None).http_context()
    if fault == "another CA":
        write_old_certificates(tmp_path, "127.0.0.1")
    (tmp_path / "token").write_text("token")
    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    lists = EndpointSlices("space", "nodes", Address(*runner.addresses[0]), tmp_path).watch()
    if fault:
        with pytest.raises(DiscoveryError, match="CERTIFICATE_VERIFY_FAILED"):
            await anext(lists)
    else:
        assert await anext(lists) == []
    await lists.aclose()
    await runner.cleanup()
