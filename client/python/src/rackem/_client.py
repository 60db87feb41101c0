"""The client, and the calls that change something."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import _values as values
from ._config import OF_ATTEMPT, Config, variable
from ._connection import Connection
from ._errors import OutcomeUnknown, Unavailable, warn
from ._forms import hosts, variables
from ._levels import check_level
from ._options import Command, JobOptions, Role
from ._request import complete
from ._steps import Steps, find_role
from ._values import Duration, JobId
from ._wire import Fields, decode
from .api import NodeCheck, Signalled


class Client(JobOptions, Steps):
    """A connection to a cluster, which threads may share. The first call connects.

    `config` is a client file or its contents; the default is the file that the commands use.
    A call keeps trying for `retry_for`, or for ever if that is `None`.

    Each change takes a `request_id`, which is otherwise random. For a day, the same user's same request with
    that id gets the first answer and changes nothing. A different request with it is refused.
    """

    def __init__(self, config: Config | str | os.PathLike[str] | None = None, *, retry_for: Duration | None = 20):
        if not isinstance(config, Config):
            config = Config.load(Config.find() if config is None else config)
        self._connection = Connection(config, values.seconds("retry_for", retry_for))

    @staticmethod
    def for_job(job: int | str) -> "Client":
        """For calls about one job. Inside that job it has the attempt's own token, and waits through any outage."""
        own = variable(OF_ATTEMPT) if os.environ.get("RACKEM_JOB_ID") == str(job) else None
        return Client(own, retry_for=None) if own else Client()

    def close(self) -> None:
        """Ends the connections, and other threads' calls with an `Error`. Jobs go on."""
        self._connection.route.close()

    def __enter__(self) -> "Client":  # noqa: PYI034 - Python 3.10 has no Self
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rackem.Client of {', '.join(self._connection.route.addresses)}>"

    def _submit(
        self,
        command: Command,
        roles: Sequence[Role],
        same_block: Sequence[Sequence[str]],
        fields: dict[str, Any],
        inherit_env: bool,
        request_id: str | None,
    ) -> int:
        complete(fields, command, roles, same_block)
        try:
            check_level(self._connection, fields)
        except Unavailable as error:
            # An earlier call with this id may have taken effect.
            raise OutcomeUnknown(request_id or secrets.token_hex(12), error.cause) from None
        fields["environment"].update(inherited(inherit_env))
        answer = self._connection.change("Submit", request_id, fields)
        for text in answer.warnings:
            warn(text)
        return int(answer.job_id)

    def cancel(self, job: JobId, *, request_id: str | None = None) -> None:
        """Cancels a job, or all of an array's tasks. It does not wait for them to stop."""
        self._control(job, "CANCEL", request_id)

    def hold(self, job: JobId, *, request_id: str | None = None) -> None:
        """Keeps a pending job, or an array's pending tasks, from starting."""
        self._control(job, "HOLD", request_id)

    def release(self, job: JobId, *, request_id: str | None = None) -> None:
        """Ends a hold."""
        self._control(job, "RELEASE", request_id)

    def requeue(self, job: JobId, *, request_id: str | None = None) -> None:
        """Runs a job, or an array's tasks, again."""
        self._control(job, "REQUEUE", request_id)

    def signal(
        self,
        job: JobId,
        signal: int | str,
        *,
        step: int | None = None,
        batch: bool = False,
        full: bool = False,
        role: str | None = None,
        request_id: str | None = None,
    ) -> Signalled:
        """Signals a running job's tasks, or one `role`'s or `step`'s.

        With `batch` only its script gets it; with `full`, both.
        """
        if batch and full:
            raise ValueError("give `batch` or `full`, not both")
        target = "SIGNAL_TARGET_SCRIPT" if batch else "SIGNAL_TARGET_ALL" if full else None
        fields = {"signal": values.signal_number(signal), "job_id": self._id(job), "step": step, "target": target}
        # A controller that knows no roles would signal every task.
        if role is not None:
            fields["role"] = find_role(self.job(job).roles, role).name
        return decode(Signalled, self._connection.change("SignalJob", request_id, fields))

    def check_nodes(self, hostlist: str | Sequence[str], *, request_id: str | None = None) -> NodeCheck:
        """Runs the group checks on these nodes, takes the bad ones out of service, and gives what they have found.

        For operators. The checks go on if this call is interrupted.
        """
        check = self._connection.change("CheckNodes", request_id, {"nodes": hosts("hostlist", hostlist)}).id
        pause = 0.05
        while not (answer := self._connection.read("GetNodeCheck", {"id": check})).done:
            time.sleep(pause)
            pause = min(2 * pause, 1)
        return decode(NodeCheck, answer)

    def _update(self, job: JobId, fields: Fields, request_id: str | None) -> None:
        for text in self._connection.change("UpdateJob", request_id, {**fields, **self._target(job)}).warnings:
            warn(text)

    def _control(self, job: JobId, action: str, request_id: str | None) -> None:
        self._connection.change("ControlJob", request_id, {**self._target(job), "action": f"JOB_ACTION_{action}"})

    def _target(self, job: JobId) -> Fields:
        job = values.own_task(job)
        return {"job_id": self._id(job), "whole_array": values.job_ref(job)[1] is None}


def inherited(with_variables: bool) -> Fields:
    """What a job takes from this process."""
    # A name with `=` in it can be in an environment, but no program can ask for it.
    own = {name: value for name, value in os.environ.copy().items() if with_variables and name and "=" not in name}
    try:
        # `os.umask` can only read it by changing it, under other threads' feet.
        found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    except OSError:
        found = None
    return {"inherited": variables("the environment", own), "umask": found and int(found[1], 8)}
