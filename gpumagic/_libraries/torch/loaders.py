"""A DataLoader with workers pins each batch on a thread of its own, which takes CUDA."""

from typing import Any


def batches_to_pin(iterator: Any) -> int:
    """Counts the batches that a DataLoader's iterator has asked its workers for, and not yet pinned."""
    fields = vars(iterator)
    if "_pin_memory_thread" not in fields or fields["_shutdown"]:
        return 0
    pinned = list(fields["_data_queue"].queue)
    # A worker that has come to the end of an iterable dataset answers no further request.
    ended = {batch.worker_id for _, batch in pinned if type(batch).__name__ == "_IterableDatasetStopIteration"}
    arrived = {index for index, _ in pinned if type(index) is int}
    count = 0
    for index, (worker, *batch) in list(fields["_task_info"].items()):
        if batch or index in arrived or worker in ended:
            continue
        if fields["_workers_status"][worker]:
            count += 1
    return count
