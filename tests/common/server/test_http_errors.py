from common.errors import invalid_field
from common.server.http_errors import HttpError


def test_field_names_lose_their_prefix_but_quoted_text_is_kept():
    failure = invalid_field("chat.tools lacks 'chat.send' for sampling.n, in this chat. Add it")
    assert str(HttpError.of(failure)) == "tools lacks 'chat.send' for n, in this chat. Add it"
