from types import SimpleNamespace

import pytest

from kv_transfer.interface import TransferError
from kv_transfer.ucx.library import AddressKind, Context, Ucx
from tests.kv_transfer.pairs import needs_ucx


@needs_ucx
def test_a_cuda_pool_is_refused_by_a_ucx_without_cuda(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    pool = SimpleNamespace(on_gpu=True, bind_thread=lambda: None)
    with pytest.raises(TransferError, match="has no CUDA"):
        Context(Ucx(), pool, AddressKind(loopback=True, ipv6=False))
