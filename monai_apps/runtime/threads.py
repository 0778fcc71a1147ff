"""Thread pools. Much of the work on one input is single-threaded, so inputs are processed in parallel."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits

from monai_apps.runtime.resources import get_available_memory_bytes, get_cpu_count

_MAX_THREADS = 8  # more would contend for the GIL
_BYTES_PER_THREAD = 1.5e9  # the peak for a scan of 1,000 slices


def limit_thread_pools() -> None:
    """Cap the threads of PyTorch, BLAS and ITK at `get_cpu_count`, unless `OMP_NUM_THREADS` is set.

    These libraries count the host's cores, and ignore a container's or Slurm's CPU limit.
    """
    cpu_count = get_cpu_count()
    if "OMP_NUM_THREADS" not in os.environ and cpu_count < torch.get_num_threads():
        torch.set_num_threads(cpu_count)
        threadpool_limits(cpu_count, "blas")
        os.environ.setdefault("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", str(cpu_count))


@contextmanager
def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Iterator[Result]]:
    """Yield `map(function, items)`, computed by threads that divide PyTorch's intra-op threads.

    Leaving the block early waits for the running calls and cancels the others.
    """
    torch_thread_count = torch.get_num_threads()
    memory_limit = int(get_available_memory_bytes() / _BYTES_PER_THREAD)
    thread_count = min(torch_thread_count, get_cpu_count(), len(items), _MAX_THREADS, memory_limit)
    if thread_count < 2:
        yield map(function, items)
        return
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch_thread_count)
        torch.set_num_threads(torch_thread_count // thread_count)
        executor = ThreadPoolExecutor(thread_count)
        cleanup.callback(executor.shutdown, cancel_futures=True)
        yield executor.map(function, items)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `map(function, items)`, computing up to `thread_count` results ahead of the consumer."""
    if not thread_count:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)
