"""The ways in which a job's options are given. A `(flag)` in the .proto files names one of these functions.

Each takes the keyword and its value, and gives the field. The type of `value` becomes the keyword's.
"""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from fractions import Fraction
from inspect import formatannotation
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from . import _values as values
from ._values import NUMBER, Duration
from ._wire import Fields
from .api import NotifyOn, RequeueOn, Resize, Restart

T = TypeVar("T")


def fields(options: Iterable[tuple[str, str, Callable[[str, Any], object], object]]) -> dict[str, Any]:
    """A request, from each option's keyword, path, form and value.

    A path may end in several fields with commas between them, and then its form gives a value for each.
    """
    request: dict[str, Any] = {}
    for name, path, form, value in options:
        *owners, field = path.split(".")
        message = request
        for owner in owners:
            message = message.setdefault(owner, {})
        try:
            result = None if value is None else form(name, value)
            if isinstance(result, tuple):
                message.update(zip(field.split(","), result, strict=True))
            else:
                message.update(dict.fromkeys(field.split(","), result))
        except (TypeError, AttributeError) as error:
            wanted = formatannotation(form.__annotations__["value"])
            raise TypeError(f"`{name}` takes {wanted}, not {value!r:.40}") from error
    return request


def of_type(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value


def flag(name: str, value: bool) -> bool:
    return bool(of_type(int, value))


def number(name: str, value: int) -> int:
    return operator.index(value)


def text(name: str, value: str) -> str:
    return of_type(str, value)


def pattern(name: str, value: str | os.PathLike[str]) -> str:
    return os.fspath(value)


def hosts(name: str, value: str | Sequence[str]) -> str:
    return value if isinstance(value, str) else ",".join(value)


# The controllers check these further.
positive = signed = number
array = constraint = container_name = cpu_binding = dependency = gpu_type = memory_binding = text
image = pattern
hosts_or_none = hosts


def sizes(name: str, value: int | tuple[int, int] | str) -> tuple[int, int | None]:
    """A number, or the least and the most, as `(2, 6)` or `"2-6"`."""
    if isinstance(value, str):
        if not (found := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", value, re.ASCII)):
            raise ValueError(f"`{name}`: {value!r:.40} is not a number, or a range such as '4-16'")
        value = (int(found[1]), int(found[2] or found[1]))
    ends = [number(name, end) for end in (value if isinstance(value, tuple) else (value, value))]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}`: {value!r:.40} is not a range; write the least and then the most, such as (4, 16)")
    return ends[0], ends[1] if ends[1] > ends[0] else None


def one_of(name: str, known: Sequence[str], value: str) -> str:
    """An enum's value, without its prefix."""
    if value.lower() not in known:
        raise ValueError(f"`{name}` takes {', '.join(known)}, not {value!r:.40}")
    return value.upper()


def restart(name: str, value: Restart) -> str:
    return f"RESTART_{one_of(name, get_args(Restart), value)}"


def resize(name: str, value: Resize) -> str:
    return f"RESIZE_{one_of(name, get_args(Resize), value)}"


def statuses(name: str, value: int | str | Iterable[int]) -> str:
    """In the form that the commands send, such as `3,10-12`. The controllers check text."""
    if isinstance(value, str):
        return value
    runs: list[list[int]] = []
    for status in sorted({number(name, one) for one in ([value] if isinstance(value, int) else value)}):
        if not 1 <= status <= 255:
            raise ValueError(f"`{name}` takes exit statuses from 1 to 255, not {status}")
        if runs and runs[-1][-1] == status - 1:
            runs[-1].append(status)
        else:
            runs.append([status])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def topo(name: str, value: Literal["topo"]) -> bool:
    if value != "topo":
        raise ValueError(f"`{name}` can only be 'topo'")
    return True


def folder(name: str, value: str | os.PathLike[str]) -> str:
    return str(Path(value).absolute())


def duration(name: str, value: Duration) -> timedelta | None:
    return values.duration(name, value)


def time_limit(name: str, value: timedelta | str | Literal[0]) -> timedelta | None:
    """Also takes Slurm's forms. Zero is no limit."""
    if not isinstance(value, timedelta | str) and value != 0:
        # Slurm would read it as minutes, and Python as seconds.
        raise TypeError("a number needs a unit")
    if isinstance(value, str):
        if value.strip().lower() in ("-1", "infinite", "unlimited"):
            return timedelta(0)
        if found := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", value.strip()):
            clock = [int(field) for field in found[2].split(":")]
            sizes = (3600, 60, 1) if found[1] or len(clock) == 3 else (60, 1)
            return duration(name, int(found[1] or 0) * 86400 + sum(n * size for n, size in zip(clock, sizes)))
    return duration(name, value)


def size(name: str, value: str) -> int:
    """Units are powers of 1024, and a bare number is MiB, as in Slurm."""
    found = isinstance(value, str) and re.fullmatch(rf"{NUMBER}\s*(b|[kmgt](?:i?b)?|)", value.strip().lower())
    if not found:
        raise ValueError(f"`{name}`: {value!r:.40} is not a size; write '512M', '64G' or '1.5T'")
    return math.ceil(Fraction(found[1]) * (1 << 10 * "bkmgt".index(found[2][:1] or "m")))


def bandwidth(name: str, value: float) -> int:
    if not 0 <= value <= 1e6:
        raise ValueError(f"`{name}` must be from 0 to 1,000,000 Gbit/s")
    return round(value * 1000)


def moment(name: str, value: datetime | Duration) -> Fields:
    if isinstance(value, datetime):
        return {"at": value}
    if isinstance(value, str):
        value = value.strip().removeprefix("now").removeprefix("+") or 0
    return {"after": duration(name, value)}


def warning(name: str, value: int | str) -> Fields:
    """Reads `USR1@120`, `sigterm@2m` or 10."""
    signal, at, lead = value.partition("@") if isinstance(value, str) else (value, "", "")
    lead = lead.strip() if at else "60"
    return {"signal": values.signal_number(signal), "lead": duration(name, f"{lead}s" if lead.isdigit() else lead)}


def mounts(name: str, value: str | Sequence[str]) -> list[str]:
    """A list, or text with commas."""
    return [item for item in (value.split(",") if isinstance(value, str) else value) if item]


def names(name: str, value: str | Sequence[str]) -> list[str]:
    """No name has a comma or a space, so one that does is several."""
    return " ".join(mounts(name, value)).replace(",", " ").split()


def faults(name: str, value: RequeueOn | Sequence[RequeueOn]) -> list[str]:
    known, given = get_args(RequeueOn), [fault.lower() for fault in names(name, value)]
    if not set(given) <= set(known):
        raise ValueError(f"`{name}` takes {', '.join(known)}, not {value!r:.40}")
    return [f"REQUEUE_ON_{fault.upper()}" for fault in given]


def occasions(name: str, value: NotifyOn | Sequence[NotifyOn]) -> list[str]:
    return [f"NOTIFY_ON_{one_of(name, get_args(NotifyOn), word.replace('-', '_'))}" for word in names(name, value)]


def variables(name: str, value: Mapping[str, str]) -> list[Fields]:
    for variable, content in value.items():
        if not isinstance(content, str):
            raise TypeError(f"the value of {variable} must be a string")
    # Sorted, so that a retry has the same body however its mapping was built.
    return [{"name": os.fsencode(key), "value": os.fsencode(content)} for key, content in sorted(value.items())]
