"""All the settings of one server."""

from dataclasses import dataclass
from importlib.metadata import version

from cli.flags import to_arguments
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    engine: EngineSettings
    server: ServerSettings
    role: PrefillSettings | DecodeSettings

    @property
    def prefill(self) -> PrefillSettings | None:
        return self.role if isinstance(self.role, PrefillSettings) else None

    @property
    def decode(self) -> DecodeSettings | None:
        return self.role if isinstance(self.role, DecodeSettings) else None

    @property
    def name(self) -> str:
        return "prefill" if self.prefill else "decode"

    @property
    def api_workers(self) -> int:
        return self.prefill.api_workers if self.prefill else 1

    @property
    def info(self) -> dict[str, str]:
        """The labels of the server's info metric."""
        model = self.engine.served_model_name or self.engine.model
        return {"role": self.name, "model": model, "version": version("kvrelay")}

    def arguments(self) -> list[str]:
        """Those of the server's other processes."""
        return [self.name, *to_arguments(self.engine, self.server, self.role)]
