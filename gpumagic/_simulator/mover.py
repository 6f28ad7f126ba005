"""`Mover`, `Inventory` and `Rescuer` for the simulated pool."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from gpumagic._heap.objects import all_instances
from gpumagic._libraries.moving import Block, HostBlock, Inventory, Mover
from gpumagic._libraries.rescuing import Reader, Rescuer
from gpumagic._simulator import pool
from gpumagic._simulator.arrays import ndarray


@dataclass(eq=False, kw_only=True)
class _Block(Block):
    memory: pool.Block


class _Inventory(Inventory):
    def __init__(self) -> None:
        self._memories = sorted(all_instances([pool.Block]), key=lambda memory: memory.address)

    def blocks(self, ordinal: int, *, only_pooled: bool = False) -> list[Block]:
        memories = (memory for memory in self._memories if not (only_pooled and memory.host))
        return [_Block(0, memory.address, memory.size, None, memory.host, memory=memory) for memory in memories]


class SimulatedMover(Mover):
    """The values are NumPy's throughout, so only the addresses change."""

    def __init__(self, name: str) -> None:
        self.name = name

    @contextmanager
    def inventory(self) -> Iterator[Inventory]:
        yield _Inventory()

    def attach_hosts(self, blocks: Sequence[Block], hosts: Sequence[HostBlock]) -> None:
        for block, host in zip(blocks, hosts, strict=True):
            self.attach(block, pool.Block(pool.this_pool(), 0, host.address, host.size, host))
            block.note_offloaded(host, 0)

    def allocate(self, block: Block, past_limit: bool) -> tuple[int, Any] | None:
        with suppress(pool.OutOfMemoryError):
            memory = pool.this_pool().allocate(block.size)
            return memory.address, memory
        return None

    def attach(self, block: Block, memory: Any) -> None:
        old = cast(_Block, block).memory
        old.__dict__, memory.__dict__ = memory.__dict__, old.__dict__


class SimulatedRescuer(Rescuer):
    """The values are NumPy's, so they need no copy to be read."""

    def arrays(self) -> list[Any]:
        return all_instances([ndarray])

    def rescue(self, read: Reader) -> None:
        return
