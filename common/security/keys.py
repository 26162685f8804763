"""Secrets, from a file that is reread or from the environment. Never in a flag or a log."""

import hmac
import logging
import os
import re
import time
from pathlib import Path

from common.errors import StartupError

log = logging.getLogger(__name__)

VARIABLES = {
    "api-key": "KVRELAY_API_KEY",
    "admin-key": "KVRELAY_ADMIN_KEY",
    "node-secret": "KVRELAY_NODE_SECRET",
}
REREAD_AFTER_S = 1.0


class Keys:
    """Any listed key is accepted and the first is sent, so keys can be rotated gradually."""

    def __init__(self, kind: str, path: str | None) -> None:
        self._path, self._read_at, self._last_error = path, time.monotonic(), ""
        variable = VARIABLES[kind]
        try:
            self._keys = self._read(path) if path else _parse(os.environ.get(variable, ""))
        except (OSError, ValueError) as error:
            raise StartupError(f"{f'--{kind}-file' if path else variable}: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._keys)

    @property
    def first(self) -> str:
        return next(iter(self._current()), "")

    def accepts(self, authorization: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        raw = token.encode(errors="replace")
        matches = [hmac.compare_digest(raw, key.encode()) for key in self._current()]
        return scheme.lower() == "bearer" and any(matches)

    def _current(self) -> list[str]:
        if self._path and time.monotonic() - self._read_at > REREAD_AFTER_S:
            self._read_at = time.monotonic()
            try:
                self._keys, self._last_error = self._read(self._path), ""
            except (OSError, ValueError) as error:
                if str(error) != self._last_error:
                    log.warning("keeping the last keys of %s: %s", self._path, error)
                self._last_error = str(error)
        return self._keys

    @staticmethod
    def _read(path: str) -> list[str]:
        if not (keys := _parse(Path(path).read_text(encoding="utf-8-sig", errors="replace"))):
            raise ValueError("it has no key")
        return keys


def _parse(text: str) -> list[str]:
    keys = [key for line in text.splitlines() if (key := line.strip())]
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise ValueError("write one key a line, in printable ASCII without spaces")
    return keys
