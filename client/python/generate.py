"""Makes api.bin, the API's descriptors, and api.py, its results as dataclasses, from the .proto files.

The build runs it; run it by hand before mypy. protoc's own Python is not used, because that refuses any
protobuf older than the one that made it, and a training environment often pins an old one.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
# These, and all that they hold.
RESULTS = [
    "Job", "Node", "Partition", "Reservation", "Standing",
    "GetCapacityResponse", "GetClusterResponse", "GetWhyResponse", "SignalJobResponse",
]  # fmt: skip
# The wire lets these be absent, but controllers always set them.
ALWAYS = {
    "Job.spec", "Job.submitted_at", "Job.state", "Node.state", "Node.total", "Node.free",
    "Reservation.start", "Reservation.end", "GetWhyResponse.state",
}  # fmt: skip
SCALARS = {Field.TYPE_STRING: "str", Field.TYPE_BYTES: "bytes", Field.TYPE_BOOL: "bool", Field.TYPE_DOUBLE: "float"}
TIMES = {"Timestamp": "datetime", "Duration": "timedelta"}
HEAD = '''"""What calls return. Generated from rackem's .proto files."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal
'''
OF_JOB = '''
    @property
    def name(self) -> str:
        """What listings call it."""
        return self.spec.name

    @property
    def finished(self) -> bool:
        """Whether it has left the queue and its nodes."""
        return self.state in ("completed", "failed", "cancelled", "timed_out")'''


def dataclasses(descriptors: FileDescriptorSet) -> str:
    messages, enums, notes = {}, {}, {}
    for file in descriptors.file:
        comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}
        enums.update({enum.name: enum for enum in file.enum_type})
        for i, message in enumerate(file.message_type):
            messages[message.name] = message
            for j, field in enumerate(message.field):
                notes[message.name, field.name] = " ".join(comments.get((4, i, 2, j), "").split())

    lines, wanted = [HEAD], list(RESULTS)
    for name in wanted:
        if name in enums:
            unspecified, *values = (value.name for value in enums[name].value)
            words = [value.removeprefix(unspecified.removesuffix("UNSPECIFIED")).lower() for value in values]
            lines.append(f"\n{name} = Literal{words}\n")
            continue
        lines.append(f"\n@dataclass(frozen=True, kw_only=True)\nclass {short(name)}:")
        for field in messages[name].field:
            other = field.type_name.rpartition(".")[2]
            if other and other not in TIMES and other not in wanted:
                wanted.append(other)
            kind = TIMES.get(other) or short(other) or SCALARS.get(field.type, "int")
            if field.label == Field.LABEL_REPEATED:
                kind = f"tuple[{kind}, ...]"
            elif (other or field.HasField("oneof_index")) and f"{name}.{field.name}" not in ALWAYS:
                kind += " | None"
            lines.append(f"    {field.name}: {kind}")
            if note := notes[name, field.name]:
                lines.append(f"    {note!r}")
        lines.append(OF_JOB + "\n" if name == "Job" else "")
    return "\n".join(lines)


def short(name: str) -> str:
    return "Signalled" if name == "SignalJobResponse" else name.removeprefix("Get").removesuffix("Response")


def generate() -> None:
    target = HERE / "src/rackem/api.bin"
    includes = [f"-I{HERE.parent.parent / 'proto'}", f"-I{files('grpc_tools') / '_proto'}"]
    flags = ["--include_imports", "--include_source_info", f"--descriptor_set_out={target}"]
    if protoc.main(["protoc", *includes, *flags, "rackem/v1/scheduler.proto"]):
        raise RuntimeError("cannot compile proto/rackem/v1; build from a whole checkout or from an sdist")
    descriptors = FileDescriptorSet.FromString(target.read_bytes())
    target.with_suffix(".py").write_text(dataclasses(descriptors), encoding="utf-8")
    for file in descriptors.file:
        file.ClearField("source_code_info")
    target.write_bytes(descriptors.SerializeToString())


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An sdist has the results in place of the .proto files.
        if not (HERE / "PKG-INFO").exists():
            generate()


if __name__ == "__main__":
    generate()
