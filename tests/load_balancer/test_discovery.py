import asyncio
import json
import socket
import ssl

import pytest
import trustme
from aiohttp import web

from common.addresses import Address
from load_balancer import discovery
from load_balancer.discovery import Dns, File, Static, follow
from load_balancer.kubernetes import EndpointSlices
from load_balancer.sources import parse_source
from tests.cli.saving import SAVED


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(discovery, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(discovery, "RETRY_PAUSE_S", 0.01)


async def names(lists):
    return sorted(map(str, await anext(lists)))


async def logged(caplog, words):
    while words not in caplog.text:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_targets_are_told_apart(tmp_path, monkeypatch):
    assert parse_source("dns:1,[::1]:2") == Static([Address("dns", 1), Address("::1", 2)])
    assert parse_source("dns:nodes:7") == Dns(Address("nodes", 7))
    assert parse_source(f"file:{tmp_path}") == File(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ValueError, match="only in a pod"):
        parse_source("k8s:space/nodes")


async def test_a_file_is_followed_and_its_last_good_list_stands(tmp_path, caplog):
    (path := tmp_path / "nodes").write_bytes(b"\xef\xbb\xbfa:1, b:2\r\n\r\n# c:3\r\n[::1]:4 # new")
    lists = follow(File(path))
    assert await names(lists) == ["[::1]:4", "a:1", "b:2"]
    next_list = asyncio.create_task(names(lists))
    for text, words in (
        ("", "no decode node is listed"),
        ("a:1\nb", "line 2"),
        (None, "cannot read"),
    ):
        path.unlink() if text is None else path.write_text(text)
        await logged(caplog, words)
    path.write_text("d:5")
    assert await next_list == ["d:5"]


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
async def test_a_file_gives_the_same_nodes_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "nodes").write_bytes(saved("a:1, b:2\n# gone:\u2028c:3\n[::1]:4\n"))
    assert await names(File(path).watch()) == ["[::1]:4", "a:1", "b:2"]


async def test_a_name_is_resolved_again(monkeypatch):
    answers = [["10.0.0.1", "::2"], ["10.0.0.1"], socket.gaierror("down"), ["::3", "::4"]]

    def resolve(host, port, *_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return [
            (socket.AF_INET6 if ":" in it else socket.AF_INET, 0, 0, "", (it,)) for it in answer
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    lists = follow(Dns(Address("nodes", 7)))
    assert [await names(lists), await names(lists)] == [["10.0.0.1:7"], ["[::3]:7", "[::4]:7"]]


def a_slice(name, version, **states):
    return {
        "metadata": {"name": name, "resourceVersion": version},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 1}, {"name": "grpc", "port": 2}],
        "endpoints": [{"addresses": [host], "conditions": it} for host, it in states.items()],
    }


async def test_endpoint_slices_through_an_expired_version_and_a_rotated_token(tmp_path, caplog):
    leaving = {"ready": False, "serving": True, "terminating": True}
    listings = [
        [a_slice("s", "1", a={}, b={"ready": False}, c=leaving)],
        [a_slice("s", "9", c=leaving)],
    ]
    watches = [
        [
            ("ADDED", a_slice("t", "2", d={"ready": True})),
            ("BOOKMARK", {"metadata": {"resourceVersion": "3"}}),
        ],
        [("DELETED", a_slice("s", "4")), ("ERROR", {"code": 410})],
    ]
    versions = []

    async def answer(request):
        if request.headers["Authorization"] != "Bearer new":
            return web.Response(status=401)
        if "watch" not in request.query:
            return web.json_response(
                {"metadata": {"resourceVersion": "1"}, "items": listings.pop(0)}
            )
        versions.append(request.query["resourceVersion"])
        events = [json.dumps({"type": kind, "object": item}) for kind, item in watches.pop(0)]
        return web.Response(text="\n".join(events) + "\n")

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("old")
    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    lists = follow(EndpointSlices("space", "nodes", Address(*runner.addresses[0]), tmp_path))
    first = asyncio.create_task(names(lists))
    await logged(caplog, "answered 401")
    (tmp_path / "token").write_text("new\n")
    seen = [await first, *[await names(lists) for _ in range(3)]]
    assert (seen, versions) == ([["a:2"], ["a:2", "d:2"], ["d:2"], ["c:2"]], ["1", "3"])
    await lists.aclose()
    await runner.cleanup()
