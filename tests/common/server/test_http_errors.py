from common.errors import invalid_field
from common.server.http_errors import HttpError


def test_fields_lose_their_nesting_but_the_callers_words_stay():
    failure = invalid_field("chat.tools lacks 'chat.send' for sampling.n, in this chat. Add it")
    assert str(HttpError.of(failure)) == "tools lacks 'chat.send' for n, in this chat. Add it"
