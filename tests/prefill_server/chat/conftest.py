import copy
from pathlib import Path

import pytest

from prefill_server.chat.template import ChatTemplate
from serving.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def chat_template(tiny):
    """Returns a function that probes a template's source, or several sources by name."""
    loaded = Tokenizer(Path(tiny))

    def probe(source, tool_call_parser="auto"):
        tokenizer = copy.copy(loaded)
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, tool_call_parser)

    return probe
