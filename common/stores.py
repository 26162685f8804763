"""The values of the flags for KV stores: sizes and URLs. Each check raises `ValueError`."""

import re
from urllib.parse import urlsplit

SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")
REDIS_SCHEMES = ("redis", "rediss")


def parse_size(text: str) -> int:
    """Bytes. GB is 10^9 of them, and GiB 2^30."""
    if not (found := SIZE.fullmatch(text.strip().upper())):
        raise ValueError(f"{text!r} is not a size such as 20GB or 512MiB")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def check_store_url(url: str) -> None:
    if re.fullmatch(r"file:(?!//[^/]).+", url):
        return
    try:
        parts = urlsplit(url)
        if parts.scheme in REDIS_SCHEMES and parts.hostname and parts.port != 0:
            return
    except ValueError:
        pass
    raise ValueError(f"{without_secrets(url)!r} is not file:PATH or redis://HOST:PORT")


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=//).*@", "", url).partition("?")[0]
