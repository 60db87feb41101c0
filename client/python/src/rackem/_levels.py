"""Keeps a job from controllers that would drop a part of it, and run something else than was asked for."""

from typing import Any

from ._connection import Connection
from ._errors import Refused
from ._wire import METHODS, Fields, encode

# The highest numbers that the controllers of feature level 2 know, or lose nothing by dropping.
LAST_OF_SPEC, LAST_OF_CONTAINER, LAST_OF_ENVIRONMENT = 40, 8, 7
NAMES = {"roles": "a job with roles", "max_nodes": "a range of sizes", "save": "`container_save`"}


def level_3_feature(fields: Fields) -> str | None:
    """The first thing in a submission that needs level 3."""
    request: Any = METHODS["Submit"][0].FromString(encode("Submit", fields))
    spec = request.spec
    if spec.restart == spec.DESCRIPTOR.fields_by_name["restart"].enum_type.values_by_name["RESTART_GANG"].number:
        spec.ClearField("restart")
    parts = [(spec, LAST_OF_SPEC), (spec.container, LAST_OF_CONTAINER), (request.environment, LAST_OF_ENVIRONMENT)]
    names = [field.name for message, last in parts for field, _ in message.ListFields() if field.number > last]
    return NAMES.get(names[0], f"`{names[0]}`") if names else None


def check_level(connection: Connection, fields: Fields) -> None:
    """Refuses a submission that the cluster's feature level is too low for."""
    require_level_3(connection, level_3_feature(fields))


def require_level_3(connection: Connection, what: str | None) -> None:
    """Refuses the feature, if there is one, below level 3."""
    # Any controller answers a probe at once, but it may be behind. The status waits for all of them.
    if what is None or connection.call("ProbeLeader", b"", connection.patience).feature_level >= 3:
        return
    level = connection.read("GetCluster", {}).feature_level
    if level < 3:
        until = "until every controller and node supports more"
        raise Refused("FAILED_PRECONDITION", f"{what} needs feature level 3, and the cluster is at {level} {until}")
