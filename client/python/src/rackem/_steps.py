"""Running a step inside a job. It goes on through a failover, with no output lost or repeated."""

import contextlib
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._connection import Connection
from ._errors import Error, OutcomeUnknown, Refused, Unavailable, warn
from ._forms import hosts, variables
from ._options import Command
from ._request import words
from ._streams import RECONNECT_PAUSE, Chunk, Line, Positions, Streams, lines
from ._values import JobId
from ._wire import Fields
from .api import JobRole


@dataclass(frozen=True, kw_only=True)
class StepResult:
    status: int
    """The highest among its tasks; 128 + n for signal n."""
    failure: str | None
    """Why it did not start, or was cut short."""
    lines: tuple[Line, ...]
    """What its tasks wrote, in rank order."""


class Step:
    """What the calls for one step have brought, so that a new call repeats nothing."""

    def __init__(self, connection: Connection, start: Fields, attempt: int, role: str | None) -> None:
        self.connection, self.start, self.attempt, self.role = connection, start, attempt, role
        self.control: dict[str, object] = {}
        self.positions = Positions()
        self.chunks: list[Chunk] = []
        self.is_taken = False
        self.end: Any = None

    def request(self) -> Fields:
        return {"start": {**self.start, "control": self.control, "resume": self.positions.resume()}}

    def take(self, item: Any) -> Fields | None:
        self.is_taken = True
        if item.HasField("layout"):
            self.start = {**self.start, "has_begun": True}
        elif item.HasField("chunk"):
            self.chunks.append(self.positions.advance(item.chunk, self.attempt, self.role))
        elif item.HasField("gap"):
            warn(f"job {self.start['job_id']}: {item.gap}")
        elif item.HasField("ended"):
            self.end, self.control["done"] = item.ended, item.ended.status
            return {"control": self.control}
        return None

    def follow(self, waits_out_outages: bool) -> None:
        """Until it has ended."""
        while self.end is None:
            try:
                for _ in self.connection.stream("RunStep", self.request, self.connection.patience, math.inf, self.take):
                    pass
            except Error as error:
                is_outage = isinstance(error, Unavailable) and self.is_taken and waits_out_outages
                # Once it has ended, the job may be over before the call is.
                if self.end is None and not is_outage:
                    raise
            time.sleep(RECONNECT_PAUSE)


class Steps(Streams):
    def exec(
        self,
        job: JobId,
        command: Command,
        *,
        role: str | None = None,
        node: str | Sequence[str] | None = None,
        all: bool = False,
        tasks_per_node: int = 1,
        env: Mapping[str, str] | None = None,
        request_id: str | None = None,
    ) -> StepResult:
        """Runs a command inside a running job, as `rackem exec` does, and waits for it. For its owner and operators.

        It runs on the first node of the `role`, which by default is the job's first; or on the nodes that `node`
        names, or on `all` of the role's. The tasks get no input, and their output is held in memory.
        Once the step has been taken, this waits through any outage of the controllers. Ctrl-C kills the step.
        """
        if all and node is not None:
            raise ValueError("give `node` or `all`, not both")
        now = self._now(self._id(job))
        if now.state == "preparing":
            now = next(later for later in self._changes(now) if later.state != "preparing")
        has_ranks = bool(now.roles) and now.spec.kind is None
        chosen = find_role(now.roles, role) if role is not None else now.roles[0] if has_ranks else None
        own = [one.name for one in now.nodes if not one.lost and (chosen is None or one.role == chosen.name)]
        # In a batch job or an allocation, a role is only some of the nodes.
        world = chosen if has_ranks else None
        part = None if has_ranks else chosen
        if part is not None and node is None and not own:
            raise Refused("FAILED_PRECONDITION", f"the role {part.name} of job {now.id} has no node now")
        nodes: dict[str, object]
        if all and part is None:
            # The first node chooses them, since it knows which are lost or have left by then.
            nodes = {"skips_lost": True}
        else:
            default = own if all else own[:1]
            nodes = {"nodelist": hosts("node", default if node is None else node)}
        spec = {
            "command": words(command),
            "environment": {"explicit": variables("env", env or {})},
            "job_environment": True,
            "shape": {**nodes, "tasks_per_node": tasks_per_node, "overlap": True},
            # With no image and no name, it is the job's own.
            "container": {} if (world or now).spec.container else None,
        }
        key, name = request_id or secrets.token_hex(12), world.name if world else None
        start = {"job_id": now.id, "attempt": now.attempt, "key": key, "role": name, "spec": spec}
        step = Step(self._connection, start, now.attempt, name)
        try:
            step.follow(waits_out_outages=True)
        except Unavailable as error:
            raise OutcomeUnknown(key, error.cause) from None
        except KeyboardInterrupt:
            step.control["kill"] = True
            with contextlib.suppress(Error):
                step.follow(waits_out_outages=False)
            raise
        output = sorted(lines(step.chunks, in_rank_order=False), key=lambda line: line.rank)
        return StepResult(status=step.end.status, failure=step.end.failure or None, lines=tuple(output))


def find_role(roles: Sequence[JobRole], name: str) -> JobRole:
    """In any letter case, as the controllers find it."""
    for role in roles:
        if role.name.lower().replace("-", "_") == name.lower().replace("-", "_"):
            return role
    raise ValueError(f"the job has no role {name!r:.80}; it has {', '.join(one.name for one in roles) or 'none'}")
