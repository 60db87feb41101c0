"""The ways in which a call can fail, and warnings."""

import inspect
import warnings


class Error(Exception):
    """A call failed."""


class ConfigError(Error):
    """The client file is missing or wrong. Nothing was sent."""


class Refused(Error):
    """The cluster said no, and nothing changed. `code` is the gRPC status, such as `NOT_FOUND`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutcomeUnknown(Error):
    """A change may or may not have taken effect. Repeat it with this `request_id`."""

    def __init__(self, request_id: str, cause: str) -> None:
        super().__init__(request_id, cause)
        self.request_id = request_id
        self.cause = cause

    def __str__(self) -> str:
        return f"the outcome is unknown ({self.cause}); retry with request_id={self.request_id!r}"


class Unavailable(Error):
    """No controller answered a read in time."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"no controller could answer: {self.cause}"


class RackemWarning(UserWarning):
    """The cluster's remark on a change that it made, or on output that is missing."""


class StaleWarning(RackemWarning):
    """No controller had a quorum, so one answered from its own copy, which may be behind."""


def warn(text: str, category: type[RackemWarning] = RackemWarning) -> None:
    """Warns at the caller's line, however deep in this package it arose."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("rackem."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, category, stacklevel=level)
