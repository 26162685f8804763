import base64
import random
from urllib.parse import quote

import pytest

from common.errors import RequestFailure
from prefill_server.openai_api import data_url

SPELLINGS = {
    "plain": lambda data: base64.b64encode(data).decode(),
    "unpadded": lambda data: base64.b64encode(data).decode().rstrip("="),
    "overpadded": lambda data: base64.b64encode(data).decode() + "==",
    "url-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "wrapped": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "percent-encoded": lambda data: quote(base64.encodebytes(data), safe=""),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    "head", ["data:image/png;base64,", " DATA:image/png; charset=utf-8; BASE64, ", "data:;base64,"]
)
def test_every_spelling_gives_the_same_bytes(spell, head):
    for data in (*map(random.Random(0).randbytes, (1, 2, 3, 200_000)), b"\xff" * 200_000):
        assert data_url.decode(head + spell(data)) == data


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("https://example.com/a,b.png", "fetches nothing"),
        ("data:image/png,abcd", "fetches nothing"),
        ("data:image/png;base64,b'QUJD'", "not base64"),
        ("data:image/png;base64,QQ==QUJD", "not base64"),
        ("data:image/png;base64,QUJDR", "not base64"),
        ("data:image/png;base64,QUJé", "not base64"),
    ],
)
def test_what_is_not_base64_is_refused_and_not_skipped(url, words):
    with pytest.raises(RequestFailure, match=words):
        data_url.decode(url)
