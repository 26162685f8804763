"""Network addresses, in the `host:port` form of flags and logs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Reads `host:port` or `[ipv6]:port`."""
        host, _, port = text.strip().rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        valid_host = host and (bracketed or not any(mark in host for mark in ":/[] "))
        if not (valid_host and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"{text!r} is not host:port (write IPv6 as [::1]:50052)")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
