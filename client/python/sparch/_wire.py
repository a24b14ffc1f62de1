"""Writes and reads the bulk of Protobuf messages by hand. The library would copy it twice."""

import functools

from google.protobuf.message import DecodeError

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5


def varint(value: int) -> bytes:
    if value < 128:
        return bytes((value,))
    digits = []
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes((*digits, value))


@functools.lru_cache(maxsize=4096)
def field_start(number: int, size: int) -> bytes:
    """Returns the tag and the size that come before a delimited field's bytes."""
    return varint(number << 3 | DELIMITED) + varint(size)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the value and its end."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1


def split(data: bytes, start: int, end: int, number: int) -> tuple[bytes, list[tuple[int, int]]]:
    """Returns a message without one delimited field, and where each value of that field lies."""
    others, places = [], []
    wanted, at = number << 3 | DELIMITED, start
    try:
        while at < end:
            tag, value = read_varint(data, field := at)
            if (kind := tag & 7) == DELIMITED:
                size, value = read_varint(data, value)
                at = value + size
            elif kind == VARINT:
                _, at = read_varint(data, value)
            else:
                at = value + {FIXED64: 8, FIXED32: 4}[kind]
            if tag == wanted:
                others.append(data[start:field])
                places.append((value, start := at))
    except (IndexError, KeyError):
        at = -1
    if at != end:
        raise DecodeError("the reply is not a valid message")
    others.append(data[start:end])
    return b"".join(others), places
