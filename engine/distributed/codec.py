"""msgpack serialization of typed messages between the ranks of one worker."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import msgpack
import numpy as np

_Decoder = Callable[[Any], Any]


class MessageCodec[T]:
    """Encodes an instance of one of the dataclasses `message_types` as [type index, fields].

    Fields may be scalars, bytes, one-dimensional NumPy arrays, tuples of scalars, and lists, dicts,
    optionals, dataclasses and named tuples of these. Both ends must run the same package version.
    """

    def __init__(self, message_types: Sequence[type[T]]) -> None:
        self._type_indices = {cls: index for index, cls in enumerate(message_types)}
        self._decoders = [_build_record_decoder(cls) for cls in message_types]

    def encode(self, message: T) -> bytes:
        type_index = self._type_indices[type(message)]
        data: bytes = msgpack.packb((type_index, message), default=_encode_object)
        return data

    def decode(self, data: bytes | memoryview) -> T:
        type_index, fields = msgpack.unpackb(data, ext_hook=_decode_array, strict_map_key=False)
        message: T = self._decoders[type_index](fields)
        return message


def _encode_object(value: object) -> object:
    if isinstance(value, np.ndarray):
        # The extension type code is the dtype's character code.
        return msgpack.ExtType(ord(value.dtype.char), value.tobytes())
    return value.item() if isinstance(value, np.generic) else [*vars(value).values()]


def _decode_array(type_code: int, data: bytes) -> object:
    return np.frombuffer(data, chr(type_code))


def _build_record_decoder(record_type: type) -> _Decoder:
    decoders = [_build_decoder(hint) for hint in get_type_hints(record_type).values()]
    if not any(decoders):
        return lambda fields: record_type(*fields)
    return lambda fields: record_type(
        *[decode(each) if decode else each for decode, each in zip(decoders, fields, strict=True)]
    )


def _build_decoder(hint: Any) -> _Decoder | None:
    """Return a function from msgpack's value to a `hint`, or None if no conversion is needed."""
    if is_dataclass(hint) or hasattr(hint, "_fields"):
        return _build_record_decoder(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is tuple:
        return tuple
    if origin not in (list, dict, UnionType):
        return None
    item_hint = [argument for argument in arguments if argument is not NoneType][-1]
    if (decode := _build_decoder(item_hint)) is None:
        return None
    if origin is list:
        return lambda items: [*map(decode, items)]
    if origin is dict:
        return lambda items: {key: decode(value) for key, value in items.items()}
    return lambda value: None if value is None else decode(value)
