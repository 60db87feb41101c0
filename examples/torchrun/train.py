"""Trains a small model, with checkpoints, so that it ends the same whether or not a tray dies.

rackem run -N 16 --spares 1 -- torchrun examples/torchrun/train.py model.pt

The checkpoint must be on a file system that all of the job's nodes share.
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FEATURES = 16
BATCH = 32
LEARNING_RATE = 0.05
SAVE_EVERY = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument(
        "--pause-at",
        type=int,
        metavar="STEP",
        help="on the first attempt, wait here for you to kill a tray",
    )
    return parser.parse_args()


def batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The data follows from the step and the rank, so a repeated step repeats exactly."""
    seed = step * dist.get_world_size() + dist.get_rank()
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs.to(device), inputs.sum(dim=1, keepdim=True).sin().to(device)


def save(path: Path, state: dict[str, object]) -> None:
    """By rename, so that a tray's death leaves either the old checkpoint or the new."""
    partial = path.with_name(f"{path.name}.{os.environ.get('RACKEM_ATTEMPT', '1')}")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_node_local_rank())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1)).to(
        device
    )
    done = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        done = saved["step"]
        say(f"resuming after step {done}")

    for step in range(done + 1, arguments.steps + 1):
        inputs, targets = batch(step, device)
        loss = nn.functional.mse_loss(model(inputs), targets) / dist.get_world_size()
        parameters = list(model.parameters())
        for parameter, slope in zip(parameters, torch.autograd.grad(loss, parameters)):
            dist.all_reduce(slope)
            parameter.data -= LEARNING_RATE * slope

        if heartbeat := os.environ.get("RACKEM_HEARTBEAT_FILE"):
            Path(heartbeat).touch()
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            save(arguments.checkpoint, {"step": step, "model": model.state_dict()})
        if step == arguments.pause_at and os.environ.get("RACKEM_ATTEMPT") == "1":
            say(f"pausing at step {step}")
            signal.pause()

    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    say(f"finished {arguments.steps} steps with weights {digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
