"""MessagePack that also holds integers of over 64 bits, such as the entropy of a NumPy seed."""

from typing import Any

import msgspec
from msgspec import msgpack

_EXTENSION = 1
_NATIVE = range(-(2**63), 2**64)


def encode(value: Any) -> bytes:
    """As `msgpack.encode`. Give the decoder `ext_hook=big_ints.ext_hook`."""
    try:
        return msgpack.encode(value)
    except OverflowError:
        # Looking for such integers beforehand would slow down every report.
        return msgpack.encode(_wrapped(msgspec.to_builtins(value, builtin_types=[bytes])))


def ext_hook(code: int, data: memoryview) -> int:
    return int.from_bytes(data, signed=True)


def fits_natively(number: int) -> bool:
    return number in _NATIVE


def _wrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _wrapped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_wrapped(item) for item in value]
    if type(value) is int and not fits_natively(value):
        return msgpack.Ext(_EXTENSION, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    return value
