"""The Python SDK for rackem.

A `Client` finds the leader among the controllers and follows it through failovers. Every call that
changes something carries a request id, so its retries take effect once.
"""

from ._client import Client
from ._config import Config
from ._errors import ConfigError, Error, OutcomeUnknown, RackemWarning, Refused, StaleWarning, Unavailable
from ._options import Role
from ._progress import progress
from ._steps import StepResult
from ._streams import Chunk, Line
from .api import (
    Capacity,
    Cluster,
    Job,
    JobState,
    JobUsage,
    Node,
    NodeCheck,
    Partition,
    Reservation,
    Signalled,
    Standing,
    Why,
)

__all__ = [
    "Capacity",
    "Chunk",
    "Client",
    "Cluster",
    "Config",
    "ConfigError",
    "Error",
    "Job",
    "JobState",
    "JobUsage",
    "Line",
    "Node",
    "NodeCheck",
    "OutcomeUnknown",
    "Partition",
    "RackemWarning",
    "Refused",
    "Reservation",
    "Role",
    "Signalled",
    "StaleWarning",
    "Standing",
    "StepResult",
    "Unavailable",
    "Why",
    "progress",
]
