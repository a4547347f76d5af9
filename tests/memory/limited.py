"""One run with real memory, in a process of its own: python -m tests.memory.limited FILE KIND:LOSS:MIB..."""

import resource
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from examples.memory import settle, status
from slicewise import MicroBatch
from tests.support import Net, fit

MIB = 2**20


class Wide(Net):
    """About 1.6 MiB of activations for a sample of 1,024 positions."""

    def __init__(self, coupled):
        torch.manual_seed(1)  # the layers below are built before `Net` seeds
        super().__init__(
            None, nn.Linear(12, 64), *[nn.GELU() for _ in range(4)], nn.Linear(64, 12), dtype=torch.float32
        )
        self.body.append(nn.AdaptiveAvgPool2d((1, 6)))
        self.coupled = coupled

    def training_step(self, batch, batch_idx):
        out = self.body(batch[0])[:, 0]
        return F.cross_entropy(out, batch[1]) + (out.std(0).mean() if self.coupled else 0)


def batches(*lengths, count=160):
    chance = torch.Generator().manual_seed(0)
    return [(torch.randn(count, n, 4, generator=chance), torch.randint(6, (count,), generator=chance)) for n in lengths]


def main(file, *scenarios):
    torch.set_num_threads(1)
    settle()
    found = {}
    for coupled in (False, True):  # loads the code that the runs use
        fit(Wide(coupled), batches(64, count=16), MicroBatch(size=4, memory="1GiB"), accelerator="cpu")
    for scenario in scenarios:
        kind, loss, mib = scenario.split(":")
        module, loader = Wide(loss == "coupled"), torch.utils.data.DataLoader(batches(1024, 256, 1024), None)
        callbacks = {"stock": [], "cap": [MicroBatch(memory=f"{max(int(mib), 1)}MiB")], "limit": [MicroBatch()]}
        if kind in ("limit", "failing"):
            resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + int(mib) * MIB, resource.RLIM_INFINITY))
        Path("/proc/self/clear_refs").write_text("5")
        start = status("VmRSS")
        run = fit(module, loader, *callbacks.get(kind, [MicroBatch(size=1000)]), accelerator="cpu")
        grew = (status("VmHWM") - start) / MIB
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        found[scenario] = {"moved": run.moved, "grew": grew, "sizes": kind != "stock" and run.sizes}
    torch.save(found, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
