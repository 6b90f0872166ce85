"""Seeded ways to spoil a valid request: as bytes, as fields, and as arrays."""

import math

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from tests.recovery.wire import encode

_INTEGERS = [0, 1, 2, 3, 9, 255, 4096, 4097, 65535, 65537, -1, -2]
_INTEGERS += [2**bits + step for bits in (31, 32, 62, 63) for step in (-1, 0, 1)]
_FLOATS = [0.0, -1.0, 1.0, 2.0, 1e-45, 7e4, 3e38, 1e300, math.inf, -math.inf, math.nan]
_TEXTS = ["", "x", "\0", "../..", "%s{0}\n", "\x1b[2J", "é" * 128, "x" * 256, "x" * 70_000]
_BITS = {
    Field.CPPTYPE_UINT32: (32, False),
    Field.CPPTYPE_UINT64: (64, False),
    Field.CPPTYPE_INT64: (64, True),
    Field.CPPTYPE_ENUM: (32, True),
}


def mutate(chance, message, arrays):
    """The bytes of a spoilt request, which may yet be valid. Changes `message`."""
    arrays, way = list(arrays), chance.random()
    if way < 0.3:
        return _spoil_bytes(chance, encode(message, arrays))
    for _ in range(chance.choice([1, 1, 2, 3])):
        if arrays and chance.random() < 0.65:
            at = chance.randrange(len(arrays))
            arrays[at] = _spoil_array(chance, arrays[at])
        else:
            _spoil_field(chance, message)
    if not arrays or way < 0.9:
        return encode(message, arrays)
    # As an ordinary protobuf library would send it, but for the size of one array.
    message.ParseFromString(encode(message, arrays))
    at = chance.randrange(len(arrays))
    message.sizes[at] = _integer(chance, message.sizes[at], 64, False)
    return message.SerializeToString()


def _spoil_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, way, size = chance.randrange(len(data) + 1), chance.randrange(6), chance.randint(1, 12)
        if way < 2 and at < len(data):
            data[at] ^= 1 << chance.randrange(8)
        elif way == 2:
            del data[at : at + size if chance.random() < 0.5 else None]
        elif way == 3:
            data[at:at] = chance.randbytes(size)
        elif way == 4:
            data[at : at + size] = chance.choice([b"\0", b"\x80", b"\xff"]) * size
        else:
            data += data[at : at + 8 * size]
    return bytes(data)


def _integer(chance, old, bits, signed):
    nearby = [old + 1, old - 1, old ^ 1 << chance.randrange(bits), chance.getrandbits(bits)]
    value = chance.choice(nearby if chance.random() < 0.4 else _INTEGERS)
    half = signed << bits - 1
    return (value + half) % 2**bits - half


def _scalar(chance, field, old):
    if field.cpp_type in _BITS:
        return _integer(chance, old, *_BITS[field.cpp_type])
    if field.type == Field.TYPE_BYTES:
        return chance.randbytes(chance.randrange(40))
    if field.type == Field.TYPE_BOOL:
        return not old
    return chance.choice(_TEXTS if field.type == Field.TYPE_STRING else _FLOATS)


def _spoil_field(chance, message):
    fields = message.DESCRIPTOR.fields
    # A spoilt header stops a request at the door, so the fields behind it are chosen more often.
    weights = [0.3 if f.name == "header" else 4 if f.message_type else 1 for f in fields]
    (field,) = chance.choices(fields, weights)
    value = getattr(message, field.name)
    if chance.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        _spoil_map(chance, field.message_type.fields_by_name, value)
    elif hasattr(value, "extend"):
        if not value:
            blank = "" if field.type == Field.TYPE_STRING else 0
            value.add() if field.message_type else value.append(blank)
        at = chance.randrange(len(value))
        if chance.random() < 0.15:
            value.extend([value[at]])
        elif field.message_type:
            _spoil_field(chance, value[at])
        else:
            value[at] = _scalar(chance, field, value[at])
    elif field.message_type:
        _spoil_field(chance, value)
    else:
        setattr(message, field.name, _scalar(chance, field, value))


def _spoil_map(chance, entry, items):
    key = chance.choice([*sorted(items), _scalar(chance, entry["key"], 0)])
    if key in items and chance.random() < 0.2:
        del items[key]
    elif entry["value"].message_type:
        _spoil_field(chance, items[key])
    else:
        items[key] = _scalar(chance, entry["value"], items[key])


def _spoil_array(chance, array):
    if not len(array) or chance.random() < 0.3:
        return np.resize(array, chance.choice([0, 1, max(len(array) - 1, 0), len(array) + 1, 200]))
    array = array.copy()
    values = array[chance.choice(array.dtype.names)] if array.dtype.names else array
    at = chance.randrange(len(values))
    if chance.random() < 0.2:  # Which keeps sums right, or repeats an id.
        other = chance.randrange(len(values))
        values[[at, other]] = values[[other, chance.choice([at, other])]]
    elif values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values[at] = chance.choice(_FLOATS)
    else:
        signed = values.dtype.kind == "i"
        values[at] = _integer(chance, int(values[at]), 8 * values.itemsize, signed)
    return array
