"""Makes three files from the .proto files: api.bin, the API's descriptors; api.py, its results as dataclasses; and
_options.py, the methods whose keywords are a job's options.

The build runs it; run it by hand before mypy. protoc's own Python is not used, because that refuses any
protobuf older than the one that made it, and a training environment often pins an old one.
"""

import ast
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
# These, and all that they hold.
RESULTS = [
    "Job", "Node", "Partition", "Reservation", "Standing", "GetJobUsageResponse",
    "GetCapacityResponse", "GetClusterResponse", "GetWhyResponse", "SignalJobResponse", "GetNodeCheckResponse",
]  # fmt: skip
# The wire lets these be absent, but controllers always set them.
ALWAYS = {
    "Job.usage", "Attempt.usage", "GetJobUsageResponse.usage", "NodeUsage.usage", "UsagePoint.at", "UsagePoint.usage",
    "Job.spec", "Job.submitted_at", "Job.state", "Node.state", "Node.total", "Node.free",
    "Reservation.start", "Reservation.end", "GetWhyResponse.state", "JobRole.spec", "JobPart.state", "JobSize.at",
    "JobLoss.cause", "JobLoss.redone", "JobLoss.recovering",
}  # fmt: skip
# Only requests have these.
NEVER = {"JobRole.environment"}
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
    def roles(self) -> tuple[JobRole, ...]:
        """In rank order, each with what it has inherited. Empty for a job of one shape."""
        return self.spec.roles

    @property
    def finished(self) -> bool:
        """Whether it has left the queue and its nodes."""
        return self.state in ("completed", "failed", "cancelled", "timed_out")'''

# Only the build reads these, and an old protobuf may not understand the second.
OF_FLAGS = ("rackem/v1/flag.proto", "google/protobuf/descriptor.proto")
USUAL_FORMS = {Field.TYPE_BOOL: "flag", Field.TYPE_STRING: "text", Field.TYPE_MESSAGE: "duration"}
# Their names would hide Python's own.
RENAMED_FORMS = {"range": "sizes"}
METHODS = '''"""The methods whose keywords are a job's options. Generated from rackem's .proto files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from . import _forms as forms
from ._values import Duration, JobId
from ._wire import Fields
from .api import NotifyOn, RequeueOn, Resize, Restart

Command = Sequence[str | os.PathLike[str]]


class Role:
    def __init__(
        self,
        name: str,
        command: Command = (),
        *,
        sidecar: bool = False,
{role[keywords]}
    ) -> None:
        """One part of a job, with its own nodes and command. What it leaves out is as `submit` is given it.

        A `sidecar` is stopped once every other role has completed. The other keywords are as in `submit`:

{role[notes]}
        """
        self.name, self.command, self.sidecar = name, command, sidecar
        self._fields = forms.fields([
{role[fields]}
        ])

    def __repr__(self) -> str:
        return f"<rackem.Role {{self.name}}>"


class JobOptions:
    def submit(
        self,
        command: Command = (),
        *,
        roles: Sequence[Role] = (),
        same_block: Sequence[Sequence[str]] = (),
{submit[keywords]}
        inherit_env: bool = True,
        request_id: str | None = None,
    ) -> int:
        """Queues a gang, and gives its id once it is on the disks of a majority.

        The job starts in this process's folder, with its umask, its environment unless `inherit_env` is false,
        and `env` on top. With `roles`, the command and the keywords are the roles' defaults, and the roles that
        each list of `same_block` names lie in one block. The other keywords are the options of `rackem submit`:

{submit[notes]}
        """
        return self._submit(command, roles, same_block, forms.fields([
{submit[fields]}
        ]), inherit_env, request_id)

    def update(
        self,
        job: JobId,
        *,
{update[keywords]}
        request_id: str | None = None,
    ) -> None:
        """Changes what an unfinished job or array asks for. The keywords are the options of `rackem update`:

{update[notes]}
        """
        self._update(job, forms.fields([
{update[fields]}
        ]), request_id)

    def _submit(
        self,
        command: Command,
        roles: Sequence[Role],
        same_block: Sequence[Sequence[str]],
        fields: dict[str, Any],
        inherit_env: bool,
        request_id: str | None,
    ) -> int:
        raise NotImplementedError

    def _update(self, job: JobId, fields: Fields, request_id: str | None) -> None:
        raise NotImplementedError
'''


class Schema:
    """The API's messages and enums by name, and its fields' comments."""

    def __init__(self, descriptors: FileDescriptorSet) -> None:
        self.messages: dict[str, Any] = {}
        self.enums: dict[str, Any] = {}
        self.notes: dict[tuple[str, str], str] = {}
        self.pool: Any = descriptor_pool.DescriptorPool()
        for file in descriptors.file:
            self.pool.AddSerializedFile(file.SerializeToString())
            if file.name in OF_FLAGS:
                continue
            comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}
            self.enums.update({enum.name: enum for enum in file.enum_type})
            for i, message in enumerate(file.message_type):
                self.messages[message.name] = message
                for j, field in enumerate(message.field):
                    self.notes[message.name, field.name] = " ".join(comments.get((4, i, 2, j), "").split())

    def flag(self, field: Field) -> Any:
        """The field's `(flag)`, or `None`."""
        extension = self.pool.FindExtensionByName("rackem.v1.flag")
        classes = message_factory.GetMessageClassesForFiles(OF_FLAGS, self.pool)
        options = classes["google.protobuf.FieldOptions"].FromString(field.options.SerializeToString())
        return options.Extensions[extension] if options.HasExtension(extension) else None


class Option(NamedTuple):
    keyword: str
    path: str
    form: str
    default: str
    note: str
    of_job: bool


def options(schema: Schema, message: str, path: str = "") -> Iterator[Option]:
    """Those of the message and of the messages in it."""
    for field in schema.messages[message].field:
        inner = field.type_name.rpartition(".")[2]
        if (flag := schema.flag(field)) is not None:
            keyword, form = (
                flag.name.replace("-", "_") or field.name,
                flag.form or USUAL_FORMS.get(field.type, "number"),
            )
            names = f"{field.name},{flag.upper}" if flag.upper else field.name
            yield Option(keyword, path + names, form, flag.default, schema.notes[message, field.name], flag.of_job)
        elif inner in schema.messages and field.label != Field.LABEL_REPEATED:
            yield from options(schema, inner, f"{path}{field.name}.")


def form_types() -> dict[str, str]:
    """The type that each function of _forms.py takes, under each of its names."""
    types = {}
    for item in ast.parse((HERE / "src/rackem/_forms.py").read_text(encoding="utf-8")).body:
        if isinstance(item, ast.FunctionDef) and (annotation := item.args.args[-1].annotation):
            types[item.name] = ast.unparse(annotation)
        elif isinstance(item, ast.Assign) and isinstance(item.value, ast.Name):
            types.update({ast.unparse(target): types[ast.unparse(item.value)] for target in item.targets})
    return types


def method(schema: Schema, message: str, of_role: bool = False) -> dict[str, str]:
    """The parts of `METHODS` for one request, or for a role in it."""
    types, keywords, notes, fields = form_types(), [], [], []
    for keyword, path, form, default, note, of_job in options(schema, message):
        if of_role and of_job:
            continue
        form = RENAMED_FORMS.get(form, form)
        kind = types[form]
        if of_role:
            # With a default of its own, a role would not inherit.
            keywords.append(f"        {keyword}: {kind} | None = None,")
        elif default:
            keywords.append(f"        {keyword}: {kind} = {int(default) if kind == 'int' else default!r},")
        else:
            keywords.append(f"        {keyword}: " + ("bool = False," if kind == "bool" else f"{kind} | None = None,"))
        notes.append(f"        - `{keyword}`: {note}")
        fields.append(f"            ({keyword!r}, {path!r}, forms.{form}, {keyword}),")
    return {"keywords": "\n".join(keywords), "notes": "\n".join(notes), "fields": "\n".join(fields)}


def dataclasses(schema: Schema) -> str:
    messages, enums, notes = schema.messages, schema.enums, schema.notes
    lines, wanted = [HEAD], list(RESULTS)
    for name in wanted:
        if name in enums:
            unspecified, *values = (value.name for value in enums[name].value)
            words = [value.removeprefix(unspecified.removesuffix("UNSPECIFIED")).lower() for value in values]
            lines.append(f"\n{name} = Literal{words}\n")
            continue
        lines.append(f"\n@dataclass(frozen=True, kw_only=True)\nclass {short(name)}:")
        for field in messages[name].field:
            if f"{name}.{field.name}" in NEVER:
                continue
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


def for_run_time(descriptors: FileDescriptorSet) -> FileDescriptorSet:
    """Without comments and flags."""
    kept = FileDescriptorSet(file=[file for file in descriptors.file if file.name not in OF_FLAGS])
    for file in kept.file:
        file.ClearField("source_code_info")
        file.dependency[:] = [name for name in file.dependency if name not in OF_FLAGS]
        for field in (field for message in file.message_type for field in message.field):
            field.ClearField("options")
    return kept


def generate() -> None:
    target = HERE / "src/rackem/api.bin"
    includes = [f"-I{HERE.parent.parent / 'proto'}", f"-I{files('grpc_tools') / '_proto'}"]
    flags = ["--include_imports", "--include_source_info", f"--descriptor_set_out={target}"]
    if protoc.main(["protoc", *includes, *flags, "rackem/v1/scheduler.proto"]):
        raise RuntimeError("cannot compile proto/rackem/v1; build from a whole checkout or from an sdist")
    descriptors = FileDescriptorSet.FromString(target.read_bytes())
    schema = Schema(descriptors)
    target.with_suffix(".py").write_text(dataclasses(schema), encoding="utf-8")
    methods = METHODS.format(
        role=method(schema, "SubmitRequest", of_role=True),
        submit=method(schema, "SubmitRequest"),
        update=method(schema, "UpdateJobRequest"),
    )
    target.with_name("_options.py").write_text(methods, encoding="utf-8")
    target.write_bytes(for_run_time(descriptors).SerializeToString())


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An sdist has the results in place of the .proto files.
        if not (HERE / "PKG-INFO").exists():
            generate()


if __name__ == "__main__":
    generate()
