import json
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_server.input import json_size

TEXT = st.text('\\"[{,a\né', max_size=6)
JSON = st.recursive(
    TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def count(value, size):
    size.values += 1 + (value in ([], {}))
    size.strings += isinstance(value, str) + (len(value) if isinstance(value, dict) else 0)
    if isinstance(value, (list, dict)):
        size.containers += 1
        for item in value.values() if isinstance(value, dict) else value:
            count(item, size)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(value=JSON, slice_bytes=st.integers(1, 9))
def test_the_counts_are_those_of_the_parsed_value_wherever_the_slices_end(value, slice_bytes):
    expected, counted = json_size.JsonSize(), json_size.JsonSize()
    count(value, expected)
    with patch.object(json_size, "SLICE_BYTES", slice_bytes):
        counted.add(json.dumps(value, ensure_ascii=False).encode())
    assert counted == expected
