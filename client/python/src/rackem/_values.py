"""Durations, signals and job ids, in the forms that the commands take."""

import math
import os
import re
from datetime import timedelta

Duration = timedelta | float | str
"""A number is seconds, and text is such as `90s` or `1h30m`."""
JobId = int | str
"""Such as 12, or `"12_3"` for the task of array 12 with index 3."""

LONGEST = timedelta(days=3650)
NUMBER = r"(\d{1,24}(?:\.\d{0,24})?|\.\d{1,24})"
UNITS = {"d|days?": 86400, "h|hr|hours?": 3600, "m|min|minutes?": 60, "s|sec|seconds?": 1, "ms": 0.001}
# Linux's, from 1, whatever this machine is.
SIGNALS = (
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
)  # fmt: skip


def duration(name: str, value: Duration | None) -> timedelta | None:
    if value is None:
        return None
    if isinstance(value, str):
        text = value.strip().lower()
        part = rf"{NUMBER}\s*({'|'.join(UNITS)})(?![a-z])\s*"
        if text != "0" and not re.fullmatch(f"(?:{part}){{1,8}}", text):
            raise ValueError(f"`{name}`: {value[:40]!r} is not a duration; write 90s, 30m, 8h or 7d")
        if re.match(r"[^A-Za-z]*M(?![A-Za-z])", value):
            raise ValueError(f"`{name}`: {value[:40]!r} could mean minutes or months; write such as 6m or 180d")
        parts = re.findall(part, text)
        total = sum(float(n) * size for n, unit in parts for names, size in UNITS.items() if re.fullmatch(names, unit))
    else:
        total = value.total_seconds() if isinstance(value, timedelta) else value
    if not 0 <= total <= LONGEST.total_seconds():
        raise ValueError(f"`{name}` must be from 0 to 10 years")
    return timedelta(seconds=total)


def seconds(name: str, value: Duration | None) -> float:
    """How long to wait, where `None` is for ever."""
    span = duration(name, None if value == math.inf else value)
    return math.inf if span is None else span.total_seconds()


def signal_number(value: int | str) -> int:
    # A `signal.Signals` goes by its name, because this machine's numbers may not be Linux's.
    text = str(getattr(value, "name", value)).strip().upper().removeprefix("SIG")
    for number, name in enumerate(SIGNALS, 1):
        if text in (name, str(number)):
            return number
    raise ValueError(f"{value!r:.40} is not a signal; write such as 'USR1', or a number from 1 to 31")


def job_ref(job: JobId) -> tuple[int, int | None]:
    """The id, and the index if it names one task of an array."""
    found = re.fullmatch(r"(\d{1,19})(?:_(?:(\d{1,10})|\*))?", str(job).strip())
    if not found:
        raise ValueError(f"{job!r:.40} is not a job id; write such as 12, or '12_3' for a task of an array")
    return int(found[1]), int(found[2]) if found[2] else None


def own_task(job: JobId) -> JobId:
    """An array's first task has the array's id, and by that it means only itself."""
    is_own = str(job).strip() == os.environ.get("RACKEM_JOB_ID") == os.environ.get("RACKEM_ARRAY_JOB_ID")
    index = os.environ.get("RACKEM_ARRAY_TASK_ID")
    return f"{str(job).strip()}_{index}" if is_own and index else job
