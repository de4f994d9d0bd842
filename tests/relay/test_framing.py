"""What the relay reads of HTTP itself, checked against h11."""

from contextlib import suppress
from itertools import pairwise

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.relay.framing import MAX_FIELD_BYTES, Chunked, Malformed, parse_head
from tests.guest.examples import examples

OK = b"HTTP/1.1 200 OK\r\n"


def client():
    connection = h11.Connection(h11.CLIENT)
    connection.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    connection.send(h11.EndOfMessage())
    return connection


def decoded(raw, cuts=()):
    framing, pieces, surplus = Chunked(), [], False
    for start, end in pairwise([0, *sorted(cut % (len(raw) + 1) for cut in cuts), len(raw)]):
        surplus |= framing.decode(raw[start:end], pieces)
    return b"".join(pieces), framing.is_whole, surplus


awkward = st.lists(st.sampled_from([b"\r", b"\n", b"\r\n", b"0", b"1", b"a", b";", b" "]), max_size=12).map(b"".join)
cuts = st.lists(st.integers(0, 200), max_size=8)


@examples(200)
@given(st.lists(awkward.filter(bool), max_size=5), st.sampled_from([b"", b";a=b", b" "]), st.booleans(), awkward, cuts)
def test_chunks_give_their_data_however_they_arrive(chunks, extension, has_trailer, following, cuts):
    raw = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    raw += b"0\r\n" + b"A: b\r\n" * has_trailer + b"\r\n"
    assert decoded(raw + following, cuts) == (b"".join(chunks), True, bool(following))
    assert not decoded(raw[:-1], cuts)[1]


@pytest.mark.parametrize(
    "raw",
    [
        b"-1\r\n",
        b"0x1\r\n",
        b"1_0\r\n",
        b"\r\n",
        b"1\r\nab\r\n",
        b"1" * 17 + b"\r\n",
        b"1;" + b"a" * MAX_FIELD_BYTES,
        b"0\r\n" + b"A: b\r\n" * 30000,
    ],
    ids=lambda raw: repr(raw[:9]),
)
def test_bad_or_endless_framing_is_refused(raw):
    with pytest.raises(Malformed):
        decoded(raw)


names = st.sampled_from([b"A", b"A ", b" A", b"", b"Content-Length", b"content-length", b"Transfer-Encoding", b"\xff"])
values = st.sampled_from(
    [b"", b"1", b" 2 ", b"+1", b"1, 1", b"chunked", b"gzip, chunked", b"a\rb", b"a\0", b"a:\xc3\xa9"]
)


@examples(300)
@given(st.lists(st.tuples(names, values, st.sampled_from([b"\r\n", b"\n"])), max_size=3))
def test_a_head_that_is_accepted_means_the_same_to_h11(fields):
    raw = OK + b"".join(b"%b:%b%b" % field for field in fields) + b"\r\n"
    with suppress(Malformed):
        head = parse_head(raw)
        (theirs := client()).receive_data(raw)
        expected = list(theirs.next_event().headers)
        assert [(name.lower().encode(), value.encode()) for name, value in head.headers.items()] == expected
        assert (head.length is not None) + head.is_chunked == sum(name != b"a" for name, _ in expected) <= 1


@pytest.mark.parametrize(
    "raw, keeps_alive",
    [
        (b"HTTP/1.1 200\n\n", True),
        (OK + b"Connection: Close\r\n\r\n", False),
        (b"HTTP/1.0 200 OK\r\n\r\n", False),
        (b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n\r\n", True),
    ],
)
def test_a_connection_is_kept_only_if_the_server_keeps_it(raw, keeps_alive):
    assert parse_head(raw).keeps_alive == keeps_alive
