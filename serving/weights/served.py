"""Which weights a server has now, and what follows from that."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from common.protocol import with_protocol
from engine.config import ModelInfo, WeightsInfo


@dataclass(frozen=True, kw_only=True)
class WeightsChange:
    """An `UpdateWeights`, a `Sleep` or a `Wake`."""

    sleep: bool = False
    path: str = ""  # Without it, the server reads its own checkpoint again.
    digest: str = ""  # that the weights must have, if it is known
    called_at_ms: int  # Unix time. Of two prefill servers that disagree, the later call wins.


@dataclass(frozen=True, kw_only=True)
class WeightsState:
    info: WeightsInfo
    asleep: bool = False
    changed_at_ms: int = 0  # of the last `WeightsChange`


class ServedWeights:
    """Every process of a server has its own copy. It changes only while no request runs."""

    def __init__(self, model: ModelInfo) -> None:
        self.state = WeightsState(info=model.first_weights)
        self.fingerprint = with_protocol(model.fingerprint)  # changes in place
        self._first_digest, self._key_suffix = model.first_weights.digest, b""

    @property
    def version(self) -> str:
        return self.state.info.version

    def differs_from(self, other: WeightsState) -> bool:
        return (self.version, self.state.asleep) != (other.info.version, other.asleep)

    def set(self, state: WeightsState) -> None:
        self.state, digest = state, state.info.digest
        self.fingerprint["weights"] = digest
        # A cache tier's namespace is that of the first weights, so later ones extend the keys.
        self._key_suffix = b"" if digest == self._first_digest else bytes.fromhex(digest)

    def to_tier_keys(self, keys: Iterable[bytes]) -> list[str]:
        return [(key + self._key_suffix).hex() for key in keys]

    def from_tier_keys(self, keys: Iterable[bytes]) -> Iterator[bytes]:
        suffix = self._key_suffix
        return (key.removesuffix(suffix) for key in keys if key.endswith(suffix))
