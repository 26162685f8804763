from pathlib import Path

import pytest

from common.errors import StartupError
from serving.tokenizer import Tokenizer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_chat_template_comes_from_a_file_or_the_flag(tiny, tmp_path, encoding):
    template = "Q\r\n{{ messages[0].content }}"
    (file := tmp_path / "chat.jinja").write_bytes(template.encode(encoding))
    for source in (str(file), template):
        assert Tokenizer(Path(tiny), source).chat_template.splitlines() == template.splitlines()


def test_a_missing_chat_template_fails_at_startup(tiny):
    with pytest.raises(StartupError, match="--chat-template"):
        Tokenizer(Path(tiny), "no/such/file")
