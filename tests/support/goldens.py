"""Golden bytes of every v1 message, which all later package versions must parse.

`python tests/support/goldens.py` appends goldens for the fields that have none. `--rewrite`
replaces all of them, and is only for a wire version that has never been released.
"""

import argparse
import importlib
import json
import pkgutil
from pathlib import Path

from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor

from kvbaton.proto import v1

GOLDENS_PATH = Path(__file__).parents[1] / "proto" / "goldens.jsonl"


def list_file_descriptors():
    names = sorted(m.name for m in pkgutil.iter_modules(v1.__path__) if m.name.endswith("_pb2"))
    return [importlib.import_module(f"{v1.__name__}.{name}").DESCRIPTOR for name in names]


def get_message_classes():
    """Return the class of every message, by full name."""
    files = list_file_descriptors()
    pending = [descriptor for file in files for descriptor in file.message_types_by_name.values()]
    for descriptor in pending:
        pending += [
            nested for nested in descriptor.nested_types if not nested.GetOptions().map_entry
        ]
    return {
        descriptor.full_name: message_factory.GetMessageClass(descriptor) for descriptor in pending
    }


def read_goldens():
    return [json.loads(line) for line in GOLDENS_PATH.read_text().splitlines()]


def convert_to_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def create_missing_goldens(goldens):
    """Return the goldens to add so that every message has one, and every field is set in one."""
    new_goldens = []
    for name, message_class in get_message_classes().items():
        oneof_sizes = [len(oneof.fields) for oneof in message_class.DESCRIPTOR.oneofs]
        for variant in range(max(oneof_sizes, default=1)):
            known = [
                golden["fields"] for golden in goldens + new_goldens if golden["message"] == name
            ]
            message = fill_message(message_class(), variant)
            fields = convert_to_dict(message)
            if not known or set(fields).difference(*known):
                data = message.SerializeToString(deterministic=True)
                new_goldens.append({"message": name, "hex": data.hex(), "fields": fields})
    return new_goldens


def fill_message(message, variant=0):
    """Set every field to a distinct value. `variant` selects the field of each oneof."""
    for field in message.DESCRIPTOR.fields:
        oneof, container = field.containing_oneof, getattr(message, field.name)
        if oneof and oneof.fields[variant % len(oneof.fields)] is not field:
            continue
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, value = field.message_type.fields
            if value.message_type:
                fill_message(container[_make_test_value(key)])
            else:
                container[_make_test_value(key)] = _make_test_value(value)
        elif field.message_type:
            fill_message(container.add() if field.is_repeated else container).SetInParent()
        elif field.is_repeated:
            container.extend([_make_test_value(field)] * 2)
        else:
            setattr(message, field.name, _make_test_value(field))
    return message


def _make_test_value(field):
    """Use large and negative values, which reveal a type change that small ones would hide."""
    if field.enum_type:
        return field.enum_type.values[-1].number
    if field.type == FieldDescriptor.TYPE_BYTES:
        return b"\xff\x00" + field.name.encode()
    return {
        FieldDescriptor.CPPTYPE_STRING: f"{field.name} é",
        FieldDescriptor.CPPTYPE_BOOL: True,
        FieldDescriptor.CPPTYPE_FLOAT: field.number + 0.5,
        FieldDescriptor.CPPTYPE_DOUBLE: field.number + 0.1,
        FieldDescriptor.CPPTYPE_INT32: -field.number,
        FieldDescriptor.CPPTYPE_INT64: -(2**40) - field.number,
        FieldDescriptor.CPPTYPE_UINT32: 2**31 + field.number,
        FieldDescriptor.CPPTYPE_UINT64: 2**63 + field.number,
    }[field.cpp_type]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewrite", action="store_true")
    rewrite = parser.parse_args().rewrite
    added = create_missing_goldens([] if rewrite else read_goldens())
    with GOLDENS_PATH.open("w" if rewrite else "a") as file:
        file.writelines(json.dumps(golden) + "\n" for golden in added)
    print(f"wrote {len(added)} goldens to {GOLDENS_PATH}")
