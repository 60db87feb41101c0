"""The client, and the calls that change something."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from . import _values as values
from ._config import OF_ATTEMPT, Config, variable
from ._connection import Connection
from ._errors import warn
from ._streams import Streams
from ._values import Duration, JobId
from ._wire import Fields, decode
from .api import RequeueOn, Signalled


class Client(Streams):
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

    def submit(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        nodes: int | None = None,
        segment: int | None = None,
        spread_segments: bool = False,
        consolidate_segments: bool = False,
        exclusive: Literal["topo"] | None = None,
        nodelist: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        imex_per_segment: bool = False,
        constraint: str | None = None,
        gpu_type: str | None = None,
        partition: str | None = None,
        account: str | None = None,
        tasks_per_node: int = 1,
        gpus_per_node: int | None = None,
        cpus_per_node: int | None = None,
        mem: str | None = None,
        bandwidth: float | None = None,
        time: timedelta | str | None = None,
        min_runtime: Duration | None = None,
        signal: int | str | None = None,
        grace: Duration | None = None,
        fence_after: Duration | None = None,
        priority: int = 0,
        spares: int = 0,
        requeue_on: RequeueOn | Sequence[RequeueOn] = (),
        max_attempts: int | None = None,
        start_timeout: Duration | None = None,
        stall_timeout: Duration | None = None,
        no_requeue: bool = False,
        array: str | None = None,
        dependency: str | None = None,
        begin: datetime | Duration | None = None,
        comment: str | None = None,
        hold: bool = False,
        name: str | None = None,
        chdir: str | os.PathLike[str] = ".",
        output: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        container_image: str | os.PathLike[str] | None = None,
        container_mounts: str | Sequence[str] = (),
        container_workdir: str | None = None,
        container_name: str | None = None,
        container_env: str | Sequence[str] = (),
        container_mount_home: bool = False,
        container_remap_root: bool = False,
        container_readonly: bool = False,
        request_id: str | None = None,
    ) -> int:
        """Queues a gang, and gives its id once it is on the disks of a majority.

        The keywords are the options of `rackem submit`. The job starts in this process's folder, with its umask,
        its environment unless `inherit_env` is false, and `env` on top.
        """
        if isinstance(command, str | bytes) or not all(isinstance(word, str | os.PathLike) for word in command):
            raise TypeError("`command` is a list of strings, such as ['torchrun', 'train.py']; no shell splits it")
        if exclusive not in (None, "topo"):
            raise ValueError("`exclusive` can only be 'topo'")
        container = {
            "image": container_image and os.fspath(container_image),
            "mounts": values.listed(container_mounts),
            "workdir": container_workdir,
            "name": container_name,
            "keep_variables": values.words(container_env),
            "mount_home": container_mount_home,
            "remap_root": container_remap_root,
            "read_only": container_readonly,
        }
        spec = {
            "command": [os.fspath(word) for word in command],
            "nodes": nodes,
            "segment": segment,
            "spread_segments": spread_segments,
            "consolidate_segments": consolidate_segments,
            "exclusive_topo": exclusive == "topo",
            "nodelist": values.hostlist(nodelist),
            "exclude": values.hostlist(exclude),
            "imex_per_segment": imex_per_segment,
            "constraint": constraint,
            "gpu_type": gpu_type,
            "partition": partition,
            "account": account,
            "tasks_per_node": tasks_per_node,
            "gpus_per_node": gpus_per_node,
            "cpus_per_node": cpus_per_node,
            "memory_bytes": values.memory(mem),
            "bandwidth_mbit": values.megabits(bandwidth),
            "time_limit": values.time_limit(time),
            "min_runtime": values.duration("min_runtime", min_runtime),
            "warning": values.warning(signal),
            "grace": values.duration("grace", grace),
            "fence_after": values.duration("fence_after", fence_after),
            "priority": priority,
            "spares": spares,
            "requeue_on": [f"REQUEUE_ON_{fault.upper()}" for fault in values.words(requeue_on)],
            "max_attempts": max_attempts,
            "start_timeout": values.duration("start_timeout", start_timeout),
            "stall_timeout": values.duration("stall_timeout", stall_timeout),
            "no_requeue": no_requeue,
            "array": array,
            "dependency": dependency,
            "begin": values.moment(begin),
            "comment": comment,
            "name": name,
            "working_dir": str(Path(chdir).absolute()),
            "output": output and os.fspath(output),
            "container": container if any(container.values()) else None,
        }
        fields = {"spec": spec, "environment": environment(env or {}, inherit_env), "held": hold}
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
        request_id: str | None = None,
    ) -> Signalled:
        """Signals a running job's tasks, or one `step`'s. With `batch` only its script gets it; with `full`, both."""
        if batch and full:
            raise ValueError("give `batch` or `full`, not both")
        target = "SIGNAL_TARGET_SCRIPT" if batch else "SIGNAL_TARGET_ALL" if full else None
        fields = {"signal": values.signal_number(signal), "job_id": self._id(job), "step": step, "target": target}
        return decode(Signalled, self._connection.change("SignalJob", request_id, fields))

    def update(
        self,
        job: JobId,
        *,
        name: str | None = None,
        comment: str | None = None,
        priority: int | None = None,
        time: timedelta | str | None = None,
        throttle: int | None = None,
        min_runtime: Duration | None = None,
        partition: str | None = None,
        account: str | None = None,
        nodelist: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        dependency: str | None = None,
        begin: datetime | Duration | None = None,
        request_id: str | None = None,
    ) -> None:
        """Changes what an unfinished job or array asks for. The keywords are the options of `rackem update`."""
        fields = {
            "name": name,
            "comment": comment,
            "priority": priority,
            "time_limit": values.time_limit(time),
            "throttle": throttle,
            "min_runtime": values.duration("min_runtime", min_runtime),
            "partition": partition,
            "account": account,
            "nodelist": values.hostlist(nodelist),
            "exclude": values.hostlist(exclude),
            "dependency": dependency,
            "begin": values.moment(begin),
        }
        for text in self._connection.change("UpdateJob", request_id, {**fields, **self._target(job)}).warnings:
            warn(text)

    def _control(self, job: JobId, action: str, request_id: str | None) -> None:
        self._connection.change("ControlJob", request_id, {**self._target(job), "action": f"JOB_ACTION_{action}"})

    def _target(self, job: JobId) -> Fields:
        job = values.own_task(job)
        return {"job_id": self._id(job), "whole_array": values.job_ref(job)[1] is None}


def environment(explicit: Mapping[str, str], inherit: bool) -> Fields:
    def variables(given: Mapping[str, str]) -> list[dict[str, bytes]]:
        return [{"name": os.fsencode(name), "value": os.fsencode(value)} for name, value in given.items()]

    for name, value in explicit.items():
        if not isinstance(value, str):
            raise TypeError(f"`env`: the value of {name} must be a string")
    # A name with `=` in it can be in an environment, but no program can ask for it.
    inherited = {name: value for name, value in os.environ.copy().items() if inherit and name and "=" not in name}
    try:
        # `os.umask` can only read it by changing it, under other threads' feet.
        found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    except OSError:
        found = None
    # Sorted, so that a retry has the same body however its mapping was built.
    explicit = dict(sorted(explicit.items()))
    return {"inherited": variables(inherited), "explicit": variables(explicit), "umask": found and int(found[1], 8)}
