"""Makes the calls that wait for the GPU fail, which in a checkpointed process would crash it.

The checkpoint's lock holds back other calls, but not those that query or synchronise a stream, an event or a device.
The driver forbids just those, on every thread, while a graph is being captured. So an empty capture is kept open.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event, Thread
from typing import Any

from gpumagic._device.bindings import bindings, checked


def _end_capture(cuda: Any, stream: Any, afterwards: ExitStack) -> None:
    # A forbidden call spoils the capture, and there is then no graph.
    status, graph = cuda.cuStreamEndCapture(stream)
    if not status:
        afterwards.callback(cuda.cuGraphDestroy, graph)


@contextmanager
def sync_calls_blocked(contexts: Iterable[AbstractContextManager[None]], may_end: Event) -> Iterator[None]:
    """Keeps an empty capture open in each context until the block ends or `may_end` is set. Raises `CudaError`.

    It has a thread of its own, since a capture must end on the one where it began.
    """
    begun: Future[None] = Future()
    cuda = bindings()

    def hold() -> None:
        try:
            # Ending a capture is all that the checkpoint's lock lets through, so those come first.
            with ExitStack() as afterwards, ExitStack() as captures:
                for context in contexts:
                    afterwards.enter_context(context)
                    stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
                    afterwards.callback(cuda.cuStreamDestroy, stream)
                    checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
                    captures.callback(_end_capture, cuda, stream, afterwards)
                begun.set_result(None)
                may_end.wait()
        except Exception as error:
            begun.set_exception(error)

    thread = Thread(target=hold, name="gpumagic capture", daemon=True)
    thread.start()
    try:
        begun.result()
        yield
    finally:
        may_end.set()
        thread.join()
