"""Runs a function, an array, and a job that outlasts its time limit, through submitit.

python examples/slurm/sweep.py
"""

import os
import time

import submitit


def where() -> str:
    job = submitit.JobEnvironment()
    return f"{job.global_rank}@{job.hostnames[job.node]}"


def square(number: int) -> int:
    return number * number


class Patient:
    """Works until it is warned of the time limit, and finishes after the requeue."""

    def __call__(self, resumed: bool) -> str:
        while not resumed:
            time.sleep(1)
        return f"resumed after {os.environ['SLURM_RESTART_COUNT']} restart"

    def checkpoint(self, resumed: bool) -> submitit.helpers.DelayedSubmission:
        return submitit.helpers.DelayedSubmission(self, True)


def executor(**parameters: int) -> submitit.AutoExecutor:
    made = submitit.AutoExecutor(folder="submitit-logs")
    made.update_parameters(gpus_per_node=1, **parameters)
    return made


def main() -> None:
    slow = executor(timeout_min=1, slurm_signal_delay_s=40).submit(Patient(), False)
    gang = executor(nodes=2).submit(where)
    array = executor(slurm_array_parallelism=2).map_array(square, range(4))

    print(f"{type(gang).__name__}:", *gang.results())
    print("squares:", *(job.result() for job in array))
    print(slow.result())


if __name__ == "__main__":
    main()
