"""Opens the tiers that a server's flags name."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common.errors import StartupError
from common.machine import free_memory_bytes
from common.settings import ServerSettings
from common.stores import parse_size, without_secrets
from common.user_code import load_object
from engine.config import ModelInfo
from engine.distributed.sharding import RankInfo
from engine.distributed.tp_group import TPGroup
from engine.kv_cache.storage import KVStorage
from kvrelay.connector import Connector, ConnectorConfig
from serving.tiers.entries import EntryCodec, namespace
from serving.tiers.folder import FolderConnector
from serving.tiers.host import HostConnector
from serving.tiers.rank import RankTiers
from serving.tiers.tier import Tier

log = logging.getLogger(__name__)

MIN_ENTRIES = 8  # A smaller tier is a mistake, such as a size without its unit.


@dataclass(frozen=True)
class _Wanted:
    flag: str
    label: str
    kind: type[Connector]
    make: Callable[[ConnectorConfig], Connector]


def check_ranks_agree(settings: ServerSettings, tp_group: TPGroup) -> None:
    """Every rank calls it. Their paths and addresses may differ."""
    stores = [url.startswith("file:") for url in settings.kv_store]
    own = [bool(settings.kv_host_cache), stores, len(settings.kv_connector)]
    if any(theirs != own for theirs in tp_group.all_gather_json(own)):
        raise StartupError("the ranks differ in --kv-host-cache, --kv-store or --kv-connector")


def open_tiers(
    settings: ServerSettings,
    *,
    model: ModelInfo,
    storage: KVStorage,
    rank_info: RankInfo,
    on_error: Callable[[str], None] = lambda name: None,
    on_evicted: Callable[[str, Sequence[str]], None] = lambda name, keys: None,
) -> RankTiers:
    """Call it on the event loop, where the callbacks then run, each with a tier's name."""
    loop, tiers, space = asyncio.get_running_loop(), [], namespace(model.fingerprint)

    def evicted(name: str, keys: Sequence[str]) -> None:
        loop.call_soon_threadsafe(on_evicted, name, keys)

    for wanted in _wanted(settings, storage, local_ranks=rank_info.local.ranks):
        name, size = wanted.kind.name, storage.shape.block_bytes
        codec = EntryCodec(storage, namespace=space, block_bytes=size, checked=wanted.kind.checked)
        config = ConnectorConfig(
            namespace=space,
            entry_bytes=codec.entry_bytes,
            rank=rank_info.shard.rank,
            on_evicted=partial(evicted, name),
        )
        try:
            connector = wanted.make(config)
        except Exception as error:
            raise StartupError(f"{wanted.flag} {wanted.label}: {error}") from None
        tiers.append(Tier(connector, codec, label=wanted.label, on_error=partial(on_error, name)))
        log.info("KV is also kept in %s, in entries of %d bytes", wanted.label, codec.entry_bytes)
    return RankTiers(tiers, heads=rank_info.shard.kv_heads(model.kv_heads))


def _wanted(settings: ServerSettings, storage: KVStorage, *, local_ranks: int) -> Iterator[_Wanted]:
    def host(config: ConnectorConfig) -> Connector:
        size = parse_size(settings.kv_host_cache or "")
        if size > (free := free_memory_bytes()):
            raise ValueError(f"only {free / 1e6:,.0f} MB is free")
        memory = storage.host_memory(_checked_size(size // local_ranks, config))
        return HostConnector(config, memory)

    def folder(url: str, config: ConnectorConfig) -> Connector:
        size = _checked_size(parse_size(settings.kv_store_size), config)
        return FolderConnector(config, Path(url.removeprefix("file:")).expanduser(), max_bytes=size)

    if settings.kv_host_cache:
        yield _Wanted("--kv-host-cache", f"{settings.kv_host_cache} of memory", HostConnector, host)
    for url in settings.kv_store:
        if url.startswith("file:"):
            yield _Wanted("--kv-store", url, FolderConnector, partial(folder, url))
            continue
        try:
            from serving.tiers.redis_store import RedisConnector
        except ImportError:
            raise StartupError("--kv-store needs: pip install 'kvrelay[redis]'") from None
        make = partial(RedisConnector, url=url)
        yield _Wanted("--kv-store", without_secrets(url), RedisConnector, make)
    for target in settings.kv_connector:
        kind = load_object(target, flag="--kv-connector", form="FILE.py:Class")
        if not (isinstance(kind, type) and issubclass(kind, Connector)):
            raise StartupError(f"--kv-connector: {target} is no kvrelay.connector.Connector")
        yield _Wanted("--kv-connector", target, kind, kind)


def _checked_size(size_bytes: int, config: ConnectorConfig) -> int:
    if size_bytes < MIN_ENTRIES * config.entry_bytes:
        raise ValueError(f"its size is too small for KV blocks of {config.entry_bytes:,} bytes")
    return size_bytes
