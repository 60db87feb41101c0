"""Fits a line with Lightning Fabric, which finds its peers from Slurm's variables.

sbatch examples/slurm/fabric.sbatch examples/slurm/fit.py
"""

import torch
from lightning_fabric import Fabric


def main() -> None:
    fabric = Fabric(num_nodes=2, devices=2, strategy="ddp")
    fabric.launch()
    line = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = fabric.setup(line, torch.optim.SGD(line.parameters(), lr=0.25))

    # Each rank alone would learn its own number, so the mean shows that they share gradients.
    one = torch.ones(1, device=fabric.device)
    for _ in range(40):
        optimizer.zero_grad()
        fabric.backward((model(one) - fabric.global_rank).square().sum())
        optimizer.step()

    launcher = type(getattr(fabric.strategy, "cluster_environment", None)).__name__
    slope = line.weight.item()
    fabric.print(f"{launcher}: {fabric.world_size} ranks learnt {slope:.3f}")


if __name__ == "__main__":
    main()
