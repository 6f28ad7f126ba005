"""Puts a question to all workers at once, so that none can hold up the others' answers or spoil them."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import dask.config
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm.core import CommClosedError
from distributed.protocol import pickle

from gpumagic._core.errors import GpuMagicError
from gpumagic._dask.messages import Owner, Reply, WorkerRequest

LEFT = Reply("left", "died or left the cluster")
_VERSION = sys.modules["gpumagic"].__version__


class WorkerId(NamedTuple):
    """A worker as the scheduler knows it."""

    address: str
    name: str
    host: str


def _entry_point() -> Callable[..., Awaitable[Any]]:
    """Gives the function that a worker runs. A local function travels by value, so it needs no gpumagic there."""

    async def gpumagic_answer(version: str, question: bytes, dask_worker: Any) -> Any:
        from importlib import import_module

        try:
            found = import_module("gpumagic").__version__
            if found != version:
                return f"has gpumagic {found}; install {version} there"
            agent = import_module("gpumagic._dask.worker.agent")
        except ImportError as error:
            problem = "has no gpumagic" if error.name == "gpumagic" else f"cannot import gpumagic ({error})"
            return f"{problem}; install {version} there"
        return await agent.answer(dask_worker, question)

    return gpumagic_answer


class Transport:
    """The connection over which all workers are asked at once."""

    def __init__(self, client: Client) -> None:
        self._client: Any = client
        self._timeout: float = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))

    def ask(self, question: WorkerRequest, but: Collection[WorkerId] = ()) -> dict[WorkerId, Reply]:
        """Gives the answer of each worker that the scheduler lists now."""
        if self._client.status != "running":
            raise GpuMagicError(f"the Dask client has lost its scheduler (its status is {self._client.status!r})")
        try:
            answers: dict[WorkerId, Reply] = self._client.sync(self._ask_all, question, but)
        except OSError as error:
            cause = str(error) or f"no answer in {self._timeout:g} s"
            raise GpuMagicError(f"the Dask scheduler cannot be reached: {cause}") from None
        return answers

    def tell(self, question: WorkerRequest, members: Collection[WorkerId] | None = None) -> None:
        """Sends a request, and waits for no answer. Without `members`, it goes to all."""

        async def send() -> None:
            try:
                recipients = await self._members() if members is None else members
                await self._ask_each(dict.fromkeys(recipients, question))
            except OSError:
                return

        if self._client.status == "running":
            self._client.loop.add_callback(send)

    async def _members(self) -> list[WorkerId]:
        # Not `scheduler_info`, whose answer on this thread is a few seconds old.
        identity = await asyncio.wait_for(self._client.scheduler.identity(), self._timeout)
        workers = identity["workers"]
        return [WorkerId(address, str(worker["name"]), worker["host"]) for address, worker in workers.items()]

    async def _ask_all(self, question: WorkerRequest, but: Collection[WorkerId]) -> dict[WorkerId, Reply]:
        await asyncio.wait_for(self._flush(), self._timeout)
        members = [member for member in await self._members() if member not in but]
        owners = await asyncio.wait_for(self._owners_by_host(question.owners, members), self._timeout)
        answers = await self._ask_each({member: replace(question, owners=owners[member.host]) for member in members})
        silent = {member for member, answer in answers.items() if answer.state == "timed_out"}
        if silent:
            gone = silent.difference(await self._members())
            answers |= dict.fromkeys(gone, LEFT)
        return answers

    async def _flush(self) -> None:
        """Waits for the client's batch to be sent. It may have news of a deleted future, which must arrive first."""
        while self._client.scheduler_comm.buffer:
            await asyncio.sleep(0.002)

    async def _owners_by_host(
        self, owners: Mapping[Hashable, Owner], members: Iterable[WorkerId]
    ) -> dict[str, dict[Hashable, Owner]]:
        """Gives each host the owners of its own results, since all keys to all workers would swamp the scheduler.

        A result that is not there yet may land anywhere, so every host gets its owner.
        """
        hosts = {member.address: member.host for member in members}
        places = await self._client.scheduler.who_has(keys=list(owners)) if owners else {}
        held: dict[str | None, dict[Hashable, Owner]] = defaultdict(dict)
        for key, owner in owners.items():
            for address in places.get(key) or [None]:
                held[hosts.get(address or "")][key] = owner
        return {host: held[host] | held[None] for host in set(hosts.values())}

    async def _ask_each(self, questions: Mapping[WorkerId, WorkerRequest]) -> dict[WorkerId, Reply]:
        calls = [self._ask_one(member.address, question) for member, question in questions.items()]
        answers = await asyncio.gather(*calls)
        return dict(zip(questions, answers, strict=True))

    async def _ask_one(self, address: str, question: WorkerRequest) -> Reply:
        # One call for each worker, since a call for several returns nothing until the last has answered.
        call = self._client.run(_entry_point(), _VERSION, pickle.dumps(question), workers=[address])
        try:
            by_address = await asyncio.wait_for(call, self._timeout)
            answer = by_address[address]
        except CommClosedError:
            return LEFT
        except OSError:
            return Reply("timed_out", f"did not answer in {self._timeout:g} s")
        except Exception as error:
            return Reply("failed", f"failed with {type(error).__name__}: {error}")
        return answer if isinstance(answer, Reply) else Reply("no_gpumagic", answer)
