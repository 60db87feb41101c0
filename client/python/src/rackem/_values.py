"""Durations, sizes, signals and job ids, in the forms that the commands take."""

import math
import os
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from fractions import Fraction

from ._wire import Fields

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


def time_limit(value: timedelta | str | None) -> timedelta | None:
    """Also takes Slurm's forms. Zero is no limit."""
    if not isinstance(value, timedelta | str | None):
        # Slurm would read it as minutes, and Python as seconds.
        raise TypeError(f"`time` needs a unit: write '{value}m', '{value}s' or a timedelta")
    if isinstance(value, str):
        if value.strip().lower() in ("-1", "infinite", "unlimited"):
            return timedelta(0)
        if found := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", value.strip()):
            clock = [int(field) for field in found[2].split(":")]
            sizes = (3600, 60, 1) if found[1] or len(clock) == 3 else (60, 1)
            return duration("time", int(found[1] or 0) * 86400 + sum(n * size for n, size in zip(clock, sizes)))
    return duration("time", value)


def memory(value: str | None) -> int | None:
    """Units are powers of 1024, and a bare number is MiB, as in Slurm."""
    if value is None:
        return None
    found = isinstance(value, str) and re.fullmatch(rf"{NUMBER}\s*(b|[kmgt](?:i?b)?|)", value.strip().lower())
    if not found:
        raise ValueError(f"`mem`: {value!r:.40} is not a size; write '512M', '64G' or '1.5T'")
    return math.ceil(Fraction(found[1]) * (1 << 10 * "bkmgt".index(found[2][:1] or "m")))


def megabits(gigabits: float | None) -> int | None:
    if gigabits is not None and not 0 <= gigabits <= 1e6:
        raise ValueError("`bandwidth` must be from 0 to 1,000,000 Gbit/s")
    return None if gigabits is None else round(gigabits * 1000)


def moment(value: datetime | Duration | None) -> Fields | None:
    if value is None:
        return None
    return {"at": value} if isinstance(value, datetime) else {"after": duration("begin", value)}


def signal_number(value: int | str) -> int:
    # A `signal.Signals` goes by its name, because this machine's numbers may not be Linux's.
    text = str(getattr(value, "name", value)).strip().upper().removeprefix("SIG")
    for number, name in enumerate(SIGNALS, 1):
        if text in (name, str(number)):
            return number
    raise ValueError(f"{value!r:.40} is not a signal; write such as 'USR1', or a number from 1 to 31")


def warning(value: int | str | None) -> Fields | None:
    """Reads `USR1@120`, `sigterm@2m` or 10."""
    if value is None:
        return None
    signal, at, lead = value.partition("@") if isinstance(value, str) else (value, "", "")
    lead = lead.strip() if at else "60"
    return {"signal": signal_number(signal), "lead": duration("signal", f"{lead}s" if lead.isdigit() else lead)}


def listed(value: str | Sequence[str]) -> list[str]:
    """A list, or text with commas."""
    return [item for item in (value.split(",") if isinstance(value, str) else value) if item]


def words(value: str | Sequence[str]) -> list[str]:
    """The same, of names. No name has a comma or a space, so one that does is several."""
    return " ".join(listed(value)).replace(",", " ").split()


def hostlist(value: str | Sequence[str] | None) -> str | None:
    return value if value is None or isinstance(value, str) else ",".join(value)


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
