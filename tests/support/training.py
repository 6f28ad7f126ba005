"""For use inside a kernel: threads that train, load data and run plain Python, and note all that goes wrong."""

import random
import threading
import time

import torch


class Training:
    def __init__(self, device, seed=0):
        torch.manual_seed(seed)
        self._random = random.Random(seed)
        self._device = device
        layers = (layer for _ in range(4) for layer in (torch.nn.Linear(128, 128), torch.nn.Tanh()))
        self.model = torch.nn.Sequential(*layers).to(device)
        self._data = torch.randn(64, 128)
        self.steps = 0
        self._expected = self._gradients(self._data).clone()
        self._stop = threading.Event()
        self._faults = []
        work = {"training": self._train, "loading": self._load, "tuples": self._build_tuples}
        self._threads = [threading.Thread(target=self._repeat, args=[step], name=name) for name, step in work.items()]
        for thread in self._threads:
            thread.start()

    def _gradients(self, batch):
        self.model.zero_grad()
        self.loss = self.model(batch.to(self._device)).square().sum()
        self.loss.backward()
        return self.model[0].weight.grad

    def _train(self):
        assert torch.allclose(self._gradients(self._data), self._expected)
        self.steps += 1

    def _load(self):
        self.batches = list(torch.utils.data.DataLoader(self._data, batch_size=self._random.choice([4, 16])))
        assert torch.equal(torch.cat(self.batches), self._data)

    def _build_tuples(self):
        assert len(tuple(time.sleep(0.0005) for _ in range(15))) == 15

    def _repeat(self, step):
        while not self._stop.is_set():
            try:
                step()
            except Exception as error:
                self._faults.append(repr(error))

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        return self._faults


def count_cpu_tensors():
    """Has the simulated GPU's ledger list CPU tensors, and always search as far as it can."""
    from gpumagic._libraries.torch import Adapter
    from gpumagic._setup.runtime import this_runtime
    from gpumagic._simulator.library import SimulatedLibraries, SimulatedLibrary
    from gpumagic._snapshot import allocations, search

    class CpuAdapter(Adapter):
        def devices_of(self, tensors):
            return [0] * len(tensors)

    class Both(SimulatedLibraries):
        def __call__(self):
            return [SimulatedLibrary(), adapter]

    adapter = CpuAdapter(torch)
    this_runtime().libraries = Both()
    search._is_unexplained = lambda _: True
    allocations._ALIGNED_BITS = 6  # PyTorch aligns CPU tensors to 64 bytes
