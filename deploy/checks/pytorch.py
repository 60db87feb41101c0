#!/usr/bin/env python3
"""A group check: all-reduces over all the gang's GPUs, and verifies every sum.

Its figure is the bus bandwidth in GB/s. Nodes with no GPUs use gloo.
"""

import argparse
import os
import statistics
import sys
import time
from typing import NoReturn

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 10


def could_not_test(reason: str) -> NoReturn:
    print(f"could not test: {reason}", file=sys.stderr)
    sys.exit(75)


try:
    import torch
    import torch.distributed as dist
    import torch.distributed.run
except (ImportError, OSError) as error:
    could_not_test(f"{sys.executable} cannot import PyTorch: {error}")


def term(rank: int, round_number: int) -> int:
    """Small, so that any sum is exact in a float32."""
    return 1 + (rank + round_number) % 61


def all_reduce(on_gpus: bool, mebibytes: int) -> None:
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if on_gpus
        else torch.device("cpu")
    )
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    size = mebibytes << 20
    pattern = (torch.arange(size // 4, device=device) % 251).float()

    def wait_for_device() -> None:
        if on_gpus:
            torch.cuda.synchronize()

    seconds = []
    for round_number in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
        values = pattern + term(rank, round_number)
        dist.barrier()
        wait_for_device()
        began = time.perf_counter()
        dist.all_reduce(values)
        wait_for_device()
        seconds.append(time.perf_counter() - began)
        expected = pattern * world + sum(
            term(other, round_number) for other in range(world)
        )
        if wrong := int((values != expected).sum()):
            sys.exit(f"rank {rank}: {wrong} of {values.numel()} sums are wrong")
    dist.barrier()
    dist.destroy_process_group()

    # One rank has no bus to measure.
    if rank == 0 and world > 1:
        bytes_per_second = (
            size / statistics.median(seconds[WARM_UP_ROUNDS:]) * 2 * (world - 1) / world
        )
        print(f"RACKEM_FIGURE={bytes_per_second / 1e9:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="use gloo even on nodes that have GPUs"
    )
    parser.add_argument(
        "--mebibytes",
        type=int,
        help="of each all-reduce (default: 1024, or 4 with gloo)",
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mebibytes is not None and options.mebibytes < 1:
        parser.error("--mebibytes is 1 or more")
    gpus = (
        0
        if options.cpu
        else len([gpu for gpu in os.environ.get("RACKEM_GPUS", "").split(",") if gpu])
    )

    if options.worker:
        all_reduce(gpus > 0, options.mebibytes or (1024 if gpus else 4))
    elif gpus and not dist.is_nccl_available():
        # To fall back on gloo would pass a node whose GPUs were never touched.
        could_not_test("this PyTorch has no NCCL; use another, or --cpu")
    else:
        # The other arguments of torchrun are in the task's PET_* variables.
        torch.distributed.run.main(
            [f"--nproc-per-node={gpus or 1}", "--", __file__, "--worker", *sys.argv[1:]]
        )


if __name__ == "__main__":
    main()
