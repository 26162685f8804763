"""Real UCX. No RDMA card is needed: tests that want an RDMA lane count another lane as one."""

import re
import subprocess
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from common.addresses import Address
from common.errors import StartupError
from common.settings import ServerSettings
from kv_transfer import lanes, transports
from kv_transfer.interface import TransferError, TransportUnavailable
from kv_transfer.push import LinkPush
from kv_transfer.ucx import abi, selector
from kv_transfer.ucx.context import AddressKind, Context
from kv_transfer.ucx.selector import select_ucx
from kv_transfer.ucx.sender import UcxSender
from kv_transfer.ucx.worker import Endpoint
from tests.e2e.servers import free_port
from tests.kv_transfer.pairs import MB, allow_all, connected, needs_ucx, pool, ready

pytestmark = needs_ucx
LOOPBACK = AddressKind(loopback=True)
NULL_POOL = SimpleNamespace(on_gpu=False, address=0, size_bytes=MB, bind_thread=lambda: None)


def count_as_rdma(monkeypatch, transport):
    monkeypatch.setattr(lanes, "RDMA", re.compile(transport))


def test_a_cuda_pool_is_refused_by_a_ucx_without_cuda(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    on_gpu = SimpleNamespace(on_gpu=True, bind_thread=lambda: None)
    with pytest.raises(TransportUnavailable, match="has no CUDA"):
        Context(select_ucx(), on_gpu, address_kind=LOOPBACK)


def test_failed_registrations_leak_nothing():
    ucx, process = select_ucx(), psutil.Process()

    def use_after(failures):
        for _ in range(failures):
            with pytest.raises(TransportUnavailable, match="could not register the KV pool"):
                Context(ucx, NULL_POOL, address_kind=LOOPBACK)
        return process.memory_info().rss, process.num_fds()

    (memory, descriptors), (later_memory, later_descriptors) = use_after(10), use_after(100)
    assert later_memory - memory < 4 * MB and later_descriptors <= descriptors


async def test_a_sender_does_not_register_again_at_every_retry(monkeypatch):
    ucx, starts = select_ucx(), []
    monkeypatch.setattr(
        ucx, "start", lambda it, start=ucx.start, **more: starts.append(it) or start(it, **more)
    )
    sender = UcxSender(ucx, NULL_POOL)
    for _ in range(3):
        with pytest.raises(TransportUnavailable, match="could not register the KV pool"):
            await sender.connect(Address("127.0.0.1", free_port()))
    assert len(starts) == 1


def test_a_node_that_cannot_register_uses_grpc_unless_ucx_is_required(caplog):
    opened = partial(
        transports.open_receivers, ucx=select_ucx(), pool=NULL_POOL, data_port=7, may_write=None
    )
    assert {name: it.port for name, it in opened(ServerSettings()).items()} == {"grpc": 7}
    assert "over gRPC, which is slower, because UCX could not register" in caplog.text
    for settings in (ServerSettings(transport="ucx"), ServerSettings(require_lane="tcp")):
        with pytest.raises(StartupError, match="could not register"):
            opened(settings)


def test_ud_is_no_rdma_lane():
    assert not lanes.has_lane(["ud_verbs/mlx5_0:1", "ud_mlx5/mlx5_0:1", "tcp/ib0"], "rdma")
    assert lanes.has_lane(["ud_mlx5/mlx5_0:1", "rc_mlx5/mlx5_0:1"], "rdma")


@pytest.mark.parametrize("wanted", ["rdma", "posix", "posix/memory"])
def test_a_required_rdma_lane_must_reach_the_pool(monkeypatch, wanted):
    """posix cannot register memory that others allocated, as a card without GPUDirect cannot."""
    count_as_rdma(monkeypatch, "posix")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    settings, (memory, _) = ServerSettings(require_lane=wanted), pool(1)
    ucx = transports.load_ucx(settings)
    with pytest.raises(StartupError, match="would emulate puts"):
        transports.open_senders(settings, ucx, memory)
    with pytest.raises(StartupError, match="would emulate puts"):
        transports.open_receivers(settings, ucx, memory, data_port=0, may_write=allow_all)


@pytest.mark.parametrize(("transport", "emulated"), [("posix", True), ("self", False)])
def test_a_region_says_whether_rdma_puts_are_emulated(monkeypatch, caplog, transport, emulated):
    count_as_rdma(monkeypatch, transport)
    memory, _ = pool(1)
    (context := Context(select_ucx(), memory, address_kind=LOOPBACK)).close()
    assert context.region.emulated == ("emulates RDMA puts" in caplog.text) == emulated


async def test_under_a_required_rdma_lane_a_put_fails_rather_than_be_emulated(monkeypatch):
    count_as_rdma(monkeypatch, "self")  # It reaches both pools, but the link is TCP,
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TCP_PUT_ENABLE", "n")  # which then has no put of its own
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    (source, sent), (target, got) = pool(1), pool(1)
    sent[:] = 1
    async with connected("ucx", source, target, require_lane="rdma") as (link, receiver):
        (push := LinkPush(link, receiver.region)).put([(0, 0, MB)], ready)
        with pytest.raises(TransferError, match="could only emulate a put"):
            await push.finish()
    assert not got.any()


@pytest.mark.parametrize("rdma", [True, False])
async def test_only_rdma_puts_are_confirmed_by_reading_their_last_byte(monkeypatch, rdma):
    reads, read_byte, make_context = [], Endpoint.read_byte, UcxSender.context

    def recorded(endpoint, region, offset):
        reads.append((endpoint, offset))
        return read_byte(endpoint, region, offset)

    def with_registered_tcp(sender, kind):
        (context := make_context(sender, kind)).registered_lanes.append("tcp/lo")
        return context

    monkeypatch.setattr(Endpoint, "read_byte", recorded)
    monkeypatch.setattr(UcxSender, "context", with_registered_tcp)
    count_as_rdma(monkeypatch, "tcp" if rdma else "rc")
    (source, sent), (target, _) = pool(2), pool(2)
    sent[MB - 1] = 42
    async with connected("ucx", source, target) as (link, receiver):
        (push := LinkPush(link, receiver.region)).put([(0, 0, 5), (0, 9, MB)], ready)
        await push.finish()
        seen = [(offset, endpoint._read_byte.raw) for endpoint, offset in reads]
    assert seen == [(MB + 8, bytes([42]))] * rdma


@pytest.fixture
def system_library(monkeypatch):
    """On a machine with an RDMA card, makes the given library the system's."""
    monkeypatch.setattr(selector, "rdma_cards", lambda: ["mlx5_0"])
    selector.why_not_system_library.cache_clear()
    yield partial(monkeypatch.setattr, selector, "SYSTEM_LIBRARY")
    selector.why_not_system_library.cache_clear()


def fake_ucx(folder, version, **bodies):
    """Builds a library whose functions all succeed. `bodies` gives the C of some of them."""
    bodies["ucp_get_version_string"] = f'return (long)"{version}";'
    source = "#include <stdio.h>\n#include <stdlib.h>\n" + "".join(
        f"long {name}(void *a, void *b) {{ {bodies.get(name, '')} return 0; }}\n"
        for name in abi.SIGNATURES
    )
    path = folder / "libucp.so.0"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode())
    return str(path)


def with_lane(lane):
    line = f"#      resource 0  :  md 0  dev 0  flags -- {lane}"
    return {"ucp_context_print_info": f'fputs("{line}\\n", b);'}


@pytest.mark.parametrize(
    ("version", "bodies", "on_gpu", "why"),
    [
        ("1.13.1", with_lane("rc_mlx5/mlx5_0:1"), False, "1.14 or later is needed"),
        ("1.18.0", with_lane("rc_mlx5/mlx5_0:1"), True, "UCX 1.18.0 has no CUDA"),
        ("1.18.0", with_lane("tcp/eth0"), False, "no RDMA lane, only tcp/eth0"),
        ("1.18.0", {"ucp_init_version": "_Exit(9);"}, False, "it crashed with status 9"),
        ("1.18.0", with_lane("rc_mlx5/mlx5_0:1"), False, ""),
    ],
)
def test_the_system_s_ucx_is_chosen_only_if_it_can_move_the_pool_by_rdma(
    system_library, tmp_path, caplog, version, bodies, on_gpu, why
):
    system_library(path := fake_ucx(tmp_path, version, **bodies))
    assert select_ucx(on_gpu=on_gpu).path == (selector.bundled_library() if why else path)
    assert why in caplog.text


def test_a_named_library_that_reports_no_lanes_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"is UCX 1\.13\.1, which does not report"):
        transports.load_ucx(ServerSettings(ucx_library=fake_ucx(tmp_path, "1.13.1")))
