"""Run Warp kernels on torch's tensors, device and threads."""

import importlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from fmc_utils.utils.device import runtime

if TYPE_CHECKING:
    import warp as wp

_LOAD_LOCK = threading.Lock()  # Warp's initialization is not thread-safe


def get_warp_device() -> torch.device:
    """Return the rendering device: the runtime's if it is CUDA, otherwise the CPU."""
    return runtime().device if runtime().device.type == "cuda" else torch.device("cpu")


def get_views_per_launch(view_count: int, device: torch.device) -> int:
    """Return how many views share a launch: all on CUDA, and one on the CPU, which uses threads."""
    return view_count if device.type == "cuda" else 1


def launch_kernel(
    kernel: wp.Kernel, dim: int | tuple[int, ...], inputs: Sequence[object], device: torch.device
) -> None:
    """Launch `kernel` with arguments `inputs` over a thread grid of shape `dim`."""
    import warp as wp

    # Use torch's stream, so that torch can't read a result before it is written.
    stream = wp.stream_from_torch(device) if device.type == "cuda" else None
    wp.launch(kernel, dim, inputs, device=str(device), stream=stream)


def run_in_threads[Job](
    function: Callable[[Job], object], jobs: Sequence[Job], device: torch.device
) -> None:
    """Call `function` on each job: in parallel on the CPU, where a launch uses only one core."""
    thread_count = 1 if device.type == "cuda" else torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        results = pool.map(function, jobs) if thread_count > 1 else map(function, jobs)
        list(results)


@cache
def load_kernels(module: str, device: torch.device) -> ModuleType:
    """Import and compile a kernel module of this package, so that any thread can launch it."""
    with _LOAD_LOCK:
        import warp as wp

        with wp.ScopedLogger(_QuietLogger(wp.get_logger())):
            wp.init()
            kernels = importlib.import_module(f"fmc_utils.rendering.{module}")
            wp.load_module(kernels, str(device))
    return kernels


class _QuietLogger:
    """Forwards messages to `logger`, except the creating thread's info messages.

    Those are Warp's startup banner and compile times.
    """

    def __init__(self, logger: wp.Logger) -> None:
        self.logger = logger
        self.thread_id = threading.get_ident()

    def debug(self, message: str) -> None:
        self.logger.debug(message)

    def info(self, message: str) -> None:
        if threading.get_ident() != self.thread_id:
            self.logger.info(message)

    def warning(
        self, message: str, category: type[Warning] | None = None, stacklevel: int = 1
    ) -> None:
        self.logger.warning(message, category=category, stacklevel=stacklevel + 1)

    def error(self, message: str) -> None:
        self.logger.error(message)
