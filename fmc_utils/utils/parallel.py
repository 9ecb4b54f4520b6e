"""Map a function over items: locally, or on the Ray cluster whose address is in FMC_RAY."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from fmc_utils.utils.device import runtime

if TYPE_CHECKING:
    from ray import ObjectRef

MAX_THREADS = 8

# In a Ray worker: the latest function, with its models, by object ID.
_worker_functions: dict[str, Callable[[Any], object]] = {}


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], use_threads: bool = False
) -> Generator[Result]:
    """Call `function` on each item, with a bounded number of calls in flight.

    Args:
        function: The function, which must be picklable if FMC_RAY is set.
        items: The arguments, which are consumed lazily.
        use_threads: Whether to use a thread pool if FMC_RAY isn't set. `function` must then be
            thread-safe.

    Yields:
        The results, in the order of `items`.

    Raises:
        RuntimeError: If FMC_RAY is set, and Ray is missing or the cluster has no suitable device.
    """
    address = os.getenv("FMC_RAY")
    if address:
        yield from _map_on_cluster(function, items, address)
    elif use_threads:
        yield from _map_in_threads(function, items)
    else:
        yield from map(function, items)


def _prefetch[Task](tasks: Iterable[Task], max_count: int) -> Iterator[Task]:
    """Yield `tasks` in order, after submitting up to `max_count` of them."""
    pending: deque[Task] = deque()
    for task in tasks:
        pending.append(task)
        if len(pending) >= max_count:
            yield pending.popleft()
    yield from pending


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    thread_count = min(torch.get_num_threads() + 1, MAX_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items, buffersize=2 * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)


def _map_on_cluster[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], address: str
) -> Iterator[Result]:
    try:
        import ray
    except ImportError:
        raise RuntimeError("--ray needs Ray: pip install 'fmc-utils[ray]'.") from None
    if not ray.is_initialized():
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    settings = runtime()
    gpus_per_task = 1 if settings.device.type == "cuda" else 0
    resource_name = "GPU" if gpus_per_task else "CPU"
    worker_count = int(ray.cluster_resources().get(resource_name, 0))
    if not worker_count:
        raise RuntimeError(f"The cluster at {address} has no {resource_name} to work on.")
    # Ray would deserialize a top-level reference, including its models, for every item.
    function_refs = [ray.put(function)]
    environment = {
        "FMC_DEVICE": settings.device.type,
        "FMC_PRECISION": settings.precision,
        "FMC_RAY": "",
    }
    decorate = ray.remote(num_cpus=1, num_gpus=gpus_per_task, max_calls=0, max_retries=5)
    task = decorate(_call_in_worker)
    result_refs = (task.remote(function_refs, environment, item) for item in items)
    for result_ref in _prefetch(result_refs, 4 * worker_count):
        try:
            yield ray.get(result_ref)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error


def _call_in_worker(
    function_refs: list["ObjectRef"],  # noqa: UP037  (Ray evaluates annotations)
    environment: dict[str, str],
    item: object,
) -> object:
    import ray

    os.environ.update(environment)
    object_id = function_refs[0].hex()
    if object_id not in _worker_functions:
        _worker_functions.clear()
        _worker_functions[object_id] = ray.get(function_refs[0])
    return _worker_functions[object_id](item)
