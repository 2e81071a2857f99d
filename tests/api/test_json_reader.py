"""Large bodies take another parser than small ones. Both must give the same result."""

import pytest

from server.api.json_reader import read_json
from server.errors import RequestError

SCAN_BLOCK_BYTES = 2**18


def parse_last_item(text):
    try:
        return read_json(text)[-1]
    except RequestError as error:
        return error.code


@pytest.mark.parametrize(
    "value",
    [
        *(rb'"\ud83d\ude42"', rb'"\ud83d"', rb'"\ude42"', rb'"\\ud83d"', rb'"\\\ud83d\\"', rb'"\"[[,\\"'),
        *(b'"\xff"', b'"\n"', b"NaN", b"-Infinity", b"1e999", b"-0.5", b"01", b"1,", b'{"a":1,"a":2}'),
        pytest.param(b"[" * 199 + b"]" * 199, id="200 levels"),
        pytest.param(b"[" * 202 + b"]" * 202, id="203 levels"),
    ],
)
@pytest.mark.parametrize(("filler", "offset_count"), [(b"0,", 14), (b"[],", 1)])
def test_value_parses_alike_at_every_offset_from_a_block_boundary(value, filler, offset_count):
    expected = parse_last_item(b"[%b]" % value)
    for distance in range(offset_count):
        padding = (filler * 66_000).ljust(SCAN_BLOCK_BYTES - 1 - distance)
        assert parse_last_item(b"[%b%b]" % (padding, value)) == expected
