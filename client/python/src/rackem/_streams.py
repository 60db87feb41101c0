"""Watching a job and reading its output. Both go on from where they were after a failover."""

import codecs
import io
import math
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from ._errors import Unavailable, warn
from ._levels import require_level_3
from ._listings import Listings
from ._values import Duration, JobId, job_ref, seconds
from ._wire import Fields, decode
from .api import Job

RECONNECT_PAUSE = 0.02
# The cluster remembers this many of a job's attempts.
ATTEMPTS_KEPT = 100
# A longer line comes in pieces.
LINE_LENGTH = 64 << 10


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Bytes as a task wrote them. They may stop in the middle of a line."""

    data: bytes
    attempt: int
    rank: int
    stderr: bool
    """Only if the job keeps standard error apart."""
    role: str | None = None
    """That within which `rank` counts, if the job has roles."""
    launch: int = 0
    """Tells apart the starts of one rank within an attempt. A later one is higher."""


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line of one task's output, without its ending. It prints as its text."""

    text: str
    attempt: int
    rank: int
    stderr: bool
    """Only if the job keeps standard error apart."""
    role: str | None = None
    """That within which `rank` counts, if the job has roles."""
    launch: int = 0
    """Tells apart the starts of one rank within an attempt. A later one is higher."""

    def __str__(self) -> str:
        return self.text


class Splitter:
    """Makes lines of one task's bytes. A carriage return ends one too, as in a progress bar."""

    def __init__(self, first: Chunk) -> None:
        self.first, self.rest = first, ""
        self.decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), translate=True)

    def add(self, data: bytes, last: bool = False) -> Iterator[Line]:
        *texts, self.rest = (self.rest + self.decoder.decode(data, last)).split("\n")
        if len(self.rest) > (0 if last else LINE_LENGTH):
            texts, self.rest = [*texts, self.rest], ""
        at = self.first
        for text in texts:
            yield Line(text=text, attempt=at.attempt, rank=at.rank, stderr=at.stderr, role=at.role, launch=at.launch)


def lines(chunks: Iterable[Chunk], in_rank_order: bool) -> Iterator[Line]:
    """Of one attempt or step. No line joins the text of two tasks, or of two launches of one."""
    tasks: dict[tuple[str | None, int, int, bool], Splitter] = {}
    for chunk in chunks:
        key = (chunk.role, chunk.rank, chunk.launch, chunk.stderr)
        if key not in tasks:
            # In rank order, one task's output is over when the next one's begins.
            if tasks and in_rank_order:
                yield from tasks.popitem()[1].add(b"", last=True)
            tasks[key] = Splitter(chunk)
        yield from tasks[key].add(chunk.data)
    for task in tasks.values():
        yield from task.add(b"", last=True)


class Positions:
    """How far each stream of output has been read."""

    def __init__(self) -> None:
        self.offsets: dict[tuple[int, int, int, bool], int] = {}

    def advance(self, chunk: Any, attempt: int, role: str | None) -> Chunk:
        at = chunk.position
        self.offsets[at.role, at.launch, at.rank, at.stderr] = at.offset + len(chunk.data)
        return Chunk(data=chunk.data, attempt=attempt, rank=at.rank, stderr=at.stderr, role=role, launch=at.launch)

    def resume(self) -> list[Fields]:
        return [
            {"role": role, "launch": launch, "rank": rank, "stderr": stderr, "offset": offset}
            for (role, launch, rank, stderr), offset in self.offsets.items()
        ]


@dataclass(frozen=True)
class Selection:
    """Which of an attempt's output is read, in the request's own words."""

    follow: bool
    role: str | None
    rank: int | None
    tail_lines: int | None
    stall_hook: bool


class Streams(Listings):
    def watch(self, job: JobId) -> Generator[Job, None, None]:
        """The job now, and again as it changes, until it has finished. A slow reader skips states.

        Once it has given the first, it waits through any outage of the controllers.
        """
        job_id = self._id(job)
        first = self._now(job_id)
        yield first
        yield from self._changes(first)

    def wait(self, job: JobId, timeout: Duration | None = None) -> Job:
        """Waits, through requeues and failovers, until the job has finished, and gives it however it ended.

        Given an array's id it waits for every task, and gives the first to end without completing, if any did.
        It raises `TimeoutError`, and leaves the job alone, once `timeout` has passed since the first answer.
        """
        limit, now = seconds("timeout", timeout), self._now(self._id(job))
        deadline = time.monotonic() + limit
        is_array = job_ref(job)[1] is None and now.array is not None and now.array.job_id == now.id
        try:
            return self._wait_array(now, deadline) if is_array else self._finish(now, deadline)
        except (TimeoutError, Unavailable):
            raise TimeoutError(f"job {job} has not finished after {limit:g} s") from None

    def logs(
        self,
        job: JobId,
        *,
        follow: bool = False,
        role: str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        stall_hook: bool = False,
    ) -> Generator[Line, None, None]:
        """A job's output as lines, with nothing lost or repeated by a failover. For its owner and operators.

        The default is all that there is now: every attempt's, oldest first, and each in rank order.
        `follow` goes on until the job, or the chosen attempt, has ended. Output that is missing gives a warning.
        `role` keeps the tasks of the role with that name, and `rank` counts within it, or else within the first.
        `tail` keeps each task's last lines so far, and begins with the last attempt that has started.
        `stall_hook` gives what the operator's stall hook printed on each node, in place of the tasks' output.
        """
        for chunks in self._attempts(job, attempt, Selection(follow, role, rank, tail, stall_hook)):
            yield from lines(chunks, in_rank_order=not follow)

    def output(
        self,
        job: JobId,
        *,
        follow: bool = False,
        role: str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        stall_hook: bool = False,
    ) -> Generator[Chunk, None, None]:
        """As `logs`, but the bytes as they were written."""
        for chunks in self._attempts(job, attempt, Selection(follow, role, rank, tail, stall_hook)):
            yield from chunks

    def _now(self, job_id: int) -> Job:
        """Unlike `job`, it is never stale."""
        for update in self._connection.stream("WatchJob", lambda: {"job_id": job_id}, self._connection.patience):
            return decode(Job, update.job)
        raise Unavailable("the watch ended before it gave the job")

    def _changes(self, last: Job, deadline: float = math.inf) -> Iterator[Job]:
        fields = {"job_id": last.id}
        while not last.finished:
            for update in self._connection.stream("WatchJob", lambda: fields, math.inf, deadline):
                if (job := decode(Job, update.job)) != last:
                    yield (last := job)
                    if job.finished:
                        return
            time.sleep(RECONNECT_PAUSE)

    def _finish(self, job: Job, deadline: float) -> Job:
        return next((later for later in self._changes(job, deadline) if later.finished), job)

    def _wait_array(self, first: Job, deadline: float) -> Job:
        while True:
            pages = self._pages("ListJobs", {"all": True, "array": first.id}, deadline - time.monotonic())
            tasks = [decode(Job, task) for page in pages for task in page.jobs]
            # Tasks start in order, so after the last there are few left to wait for.
            if unfinished := [task for task in tasks if not task.finished]:
                self._finish(unfinished[-1], deadline)
            else:
                return min(tasks, key=lambda t: (0, t.ended_at) if t.exit_code else (1, t.id), default=first)

    def _attempts(self, ref: JobId, attempt: int | None, selection: Selection) -> Iterator[Iterator[Chunk]]:
        job, has_tail = self.job(ref), selection.tail_lines is not None
        require_level_3(self._connection, "`tail`" if has_tail else "`stall_hook`" if selection.stall_hook else None)
        last_started = max((one.attempt for one in job.attempts if one.started_at is not None), default=0)
        first = max(last_started, 1) if has_tail else 1
        number = attempt if attempt is not None else first

        def chunks(number: int) -> Iterator[Chunk]:
            own = selection if number <= last_started else replace(selection, tail_lines=None)
            return self._chunks(job, number, own)

        while True:
            if selection.follow and job.attempt < number:
                job = next((later for later in self._changes(job) if later.attempt >= number or later.finished), job)
            if attempt is not None:
                yield chunks(attempt)
            if attempt is not None or job.attempt < number:
                return
            if len(job.attempts) >= ATTEMPTS_KEPT and number < (oldest := job.attempts[0].attempt):
                warn(f"job {job.id}: attempts before {oldest} are too old to be listed, so their output is left out")
            # A restore skips attempt numbers.
            number = next((one.attempt for one in job.attempts if one.attempt >= number), number)
            yield chunks(number)
            number += 1

    def _chunks(self, job: Job, attempt: int, selection: Selection) -> Iterator[Chunk]:
        # The roles of a batch job have no output of their own.
        names = {place: one.name for place, one in enumerate(job.roles) if job.spec.kind is None}
        wanted = {"job_id": job.id, "attempt": attempt, **asdict(selection)}
        positions = Positions()

        def fields() -> Fields:
            return {**wanted, "resume": positions.resume()}

        patience = math.inf if selection.follow else self._connection.patience
        for item in self._connection.stream("ReadOutput", fields, patience):
            if item.HasField("gap"):
                # Python shows a warning with the same text only once.
                warn(f"job {job.id}, attempt {attempt}: {item.gap}")
            elif item.HasField("chunk"):
                chunk = positions.advance(item.chunk, attempt, names.get(item.chunk.position.role))
                # An empty one only says where a tail begins.
                if chunk.data:
                    yield chunk
