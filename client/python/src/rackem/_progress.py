"""Tells rackem, from inside a job, how far its training has got."""

import operator
import os
from typing import SupportsIndex


def progress(step: SupportsIndex, *, checkpoint: bool = False) -> bool:
    """Says that this step is done, or with `checkpoint` that the job could now resume from it.

    It appends one line to a file in memory, and never waits for a controller. It gives false if it could not, as
    outside a job. Only a step that is no whole number from 0 up raises an error.
    """
    number = operator.index(step)
    if not 0 <= number < 2**64:
        raise ValueError("`step` must be from 0 to 2**64 - 1")
    line = f"{number} checkpoint\n" if checkpoint else f"{number}\n"
    try:
        # Without O_CREAT, which `open` would add.
        file = os.open(os.environ["RACKEM_PROGRESS_FILE"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, line.encode())
        finally:
            os.close(file)
    except (KeyError, OSError):
        return False
    return True
