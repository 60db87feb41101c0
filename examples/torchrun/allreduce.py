"""Adds up rank + 1 over every process of a gang, and checks the sum.

rackem run -N 4 -- torchrun examples/torchrun/allreduce.py
"""

import sys

import torch
import torch.distributed as dist


def main() -> None:
    on_gpus = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    if on_gpus:
        torch.cuda.set_device(dist.get_node_local_rank())

    total = torch.tensor([rank + 1], device="cuda" if on_gpus else "cpu")
    dist.all_reduce(total)
    dist.destroy_process_group()

    if total.item() != world * (world + 1) // 2:
        sys.exit(f"rank {rank}: {total.item()} is the wrong sum over {world} ranks")
    if rank == 0:
        print(f"the sum over {world} ranks is {total.item()}")


if __name__ == "__main__":
    main()
