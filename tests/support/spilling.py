"""For use inside a kernel on a real GPU: training that a limit can make spill."""

import hashlib
import random
import threading

import psutil
import torch

MIB = 2**20


def limit(mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1] if mib else 1.0)


def build(width=1024, layers=6):
    torch.manual_seed(0)
    linears = (torch.nn.Linear(width, width, device="cuda") for _ in range(layers))
    net = torch.nn.Sequential(*(module for linear in linears for module in (linear, torch.nn.GELU())))
    return net, torch.optim.AdamW(net.parameters(), fused=True)


def step(net, optimiser, rows):
    """Takes about 56 KiB for each row."""
    batch = torch.randn(rows, 1024, device="cuda")
    loss = net(batch).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.item()


def train(batches, prepare=lambda net: net):
    net, optimiser = build()
    model = prepare(net)
    return [step(model, optimiser, rows) for rows in batches]


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


def resident_mib():
    return psutil.Process().memory_info().rss // MIB


class Soak:
    """Seeded rounds of training. The same rounds give the same weights, whatever is done between them."""

    def __init__(self):
        self.net, self.optimiser = build()
        self.random = random.Random(0)
        self.kept = []

    def round(self):
        rows = self.random.choice([256, 256, 2048, 8192])
        way = self.random.choice(["plain"] * 6 + ["thread"] * 3 + ["workers"])
        if way == "thread":
            thread = threading.Thread(target=self._step, args=[rows])
            thread.start()
            thread.join()
            return
        if way == "workers":
            loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, multiprocessing_context="fork")
            rows += sum(int(batch.sum()) for batch in loader)
        self._step(rows)

    def _step(self, rows):
        step(self.net, self.optimiser, rows)
        self.kept = [*self.kept[-3:], torch.randn(rows, 2048, device="cuda")]

    def busy(self):
        """Spills until it is interrupted, and changes nothing."""
        print("busy", flush=True)
        while True:
            torch.ones(100 * MIB, device="cuda").sum().item()

    def digest(self):
        return digest([*self.net.parameters(), *self.kept])
