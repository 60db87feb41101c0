"""The calls that only read. Without a quorum they give a `StaleWarning`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ._connection import Connection
from ._errors import Refused
from ._values import JobId, job_ref
from ._wire import Fields, decode
from .api import Capacity, Cluster, Job, JobUsage, Node, Partition, Reservation, Standing, StepRecord, Why

# Zero is the most that the controllers give.
PAGE_SIZE = 0


class Listings:
    _connection: Connection

    def job(self, job: JobId) -> Job:
        """One job, finished or not."""
        return decode(Job, self._connection.read("GetJob", {"job_id": self._id(job)}).job)

    def jobs(
        self,
        *,
        all: bool = False,
        user: str | None = None,
        array: int | None = None,
        ended_after: datetime | None = None,
    ) -> list[Job]:
        """Everyone's unfinished jobs, by id.

        `all` adds the finished ones, other than those that finished before `ended_after`.
        `user` keeps one user's, and `array` the tasks of the array with that id.
        """
        return list(self.iter_jobs(all=all, user=user, array=array, ended_after=ended_after))

    def iter_jobs(
        self,
        *,
        all: bool = False,
        user: str | None = None,
        array: int | None = None,
        ended_after: datetime | None = None,
    ) -> Iterator[Job]:
        """What `jobs` gives, read a page at a time. Use it for a long history."""
        fields = {"all": all, "user": user, "array": array, "ended_after": ended_after}
        return (decode(Job, job) for page in self._pages("ListJobs", fields) for job in page.jobs)

    def why(self, job: JobId) -> Why:
        """What keeps a job from starting, and when it starts at the latest."""
        return decode(Why, self._connection.read("GetWhy", {"job_id": self._id(job)}))

    def usage(self, job: JobId) -> JobUsage:
        """What a job uses now and has used: in all, on each node, and over time."""
        return decode(JobUsage, self._connection.read("GetJobUsage", {"job_id": self._id(job)}))

    def steps(self, job: JobId) -> list[StepRecord]:
        """The steps of a job's current or last attempt, with what each has used."""
        return [decode(StepRecord, one) for one in self._connection.read("ListSteps", {"job_id": self._id(job)}).steps]

    def nodes(self) -> list[Node]:
        """Every node, by name."""
        return [decode(Node, node) for page in self._pages("ListNodes", {}) for node in page.nodes]

    def partitions(self) -> list[Partition]:
        """The partitions. With none configured there is one, whose name is empty."""
        return [decode(Partition, one) for one in self._connection.read("ListPartitions", {}).partitions]

    def capacity(self, *, partition: str | None = None, segment: int | None = None) -> Capacity:
        """A partition's free nodes by block, and how many segments of this size, or of each size, they hold."""
        return decode(Capacity, self._connection.read("GetCapacity", {"partition": partition, "segment": segment}))

    def budgets(self, account: str | None = None) -> list[Standing]:
        """Every budget, or one and those below it, with what each has used and been owed."""
        return [decode(Standing, one) for one in self._connection.read("ListBudgets", {"account": account}).budgets]

    def reservations(self) -> list[Reservation]:
        """The reservations that are not over."""
        return [decode(Reservation, one) for one in self._connection.read("ListReservations", {}).reservations]

    def cluster(self) -> Cluster:
        """The leader, and how far each controller has got."""
        return decode(Cluster, self._connection.read("GetCluster", {}))

    def _pages(self, method: str, fields: Fields, patience: float | None = None) -> Iterator[Any]:
        token = ""
        while True:
            page = self._connection.read(method, {**fields, "page_size": PAGE_SIZE, "page_token": token}, patience)
            yield page
            if not (token := page.next_page_token):
                return

    def _id(self, job: JobId) -> int:
        """The job id of a task such as `12_3`. A plain id takes no call."""
        first, index = job_ref(job)
        if index is None:
            return first
        array = self.job(first).array
        if array is None or array.job_id != first:
            raise Refused("NOT_FOUND", f"there is no job {job}: job {first} is not an array")
        # Ids follow indexes, so the first guess is right if those are evenly spaced.
        low, high = 0, array.count
        place = min(max(index - array.min, 0) // max(array.step, 1), high - 1)
        while low < high:
            found = (self.job(first + place).array or array).index
            if found == index:
                return first + place
            low, high = (place + 1, high) if found < index else (low, place)
            place = (low + high) // 2
        raise Refused("NOT_FOUND", f"there is no job {job}: array {first} has no task {index}")
