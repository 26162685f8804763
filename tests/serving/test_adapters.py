import contextlib
from types import SimpleNamespace

import pytest

from common.errors import RequestFailure
from engine.models.lora import AdapterFiles
from serving import adapters
from serving.adapters import MAX_VERSIONS, AdapterRegistry


class FakeEngine:
    """An adapter's digest is its weights."""

    def __init__(self):
        self.installed = set()

    @contextlib.asynccontextmanager
    async def parsed_adapter(self, config, weights):
        yield weights.decode(), SimpleNamespace(digest=weights.decode(), virtual_tokens=[])

    async def install_adapter(self, digest):
        self.installed.add(digest)
        return True

    async def remove_adapter(self, digest):
        self.installed.remove(digest)
        return True


async def install(registry, name, digest):
    files = AdapterFiles(b"", digest.encode())
    return await registry.install(name, files, beside_other_versions=True)


async def test_only_an_abandoned_version_makes_way_for_a_new_one(monkeypatch):
    registry = AdapterRegistry(engine := FakeEngine(), model_name="model", max_loras=1)
    selected, used, *_ = [await install(registry, "a", str(n)) for n in range(MAX_VERSIONS)]
    registry.select(selected)
    with pytest.raises(RequestFailure, match="none has been idle"):
        await install(registry, "a", "new")
    monkeypatch.setattr(adapters, "ABANDONED_AFTER_S", 0)
    with registry.holding(used.digest):
        await install(registry, "a", "new")
    assert engine.installed == registry.digests == {"0", "1", "3", "new"}
    assert sorted(await registry.unload("a")) == ["0", "1", "3", "new"] and not engine.installed


async def test_weights_in_use_stay_until_their_last_name_goes(monkeypatch):
    monkeypatch.setattr(adapters, "WIND_DOWN_S", 0)
    registry = AdapterRegistry(engine := FakeEngine(), model_name="model", max_loras=2)
    for name in "ab":
        await install(registry, name, "same")
    with registry.holding("same"):
        await registry.unload_version("a", "same")
        with pytest.raises(RequestFailure, match="in use by 1 requests"):
            await registry.unload_version("b", "same")
        assert engine.installed == {"same"}
    await registry.unload_version("b", "same")
    assert not engine.installed
