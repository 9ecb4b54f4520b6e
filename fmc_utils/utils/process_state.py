"""Serialize the few library calls that must change process-wide state while they run.

Each such change restores the previous state on exit. If two threads interleaved, one would restore
the other's change, and so make it permanent.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

PROCESS_STATE_LOCK = threading.RLock()


@contextmanager
def suppress_warnings(category: type[Warning]) -> Iterator[None]:
    """Ignore warnings of `category` inside the block."""
    with PROCESS_STATE_LOCK, warnings.catch_warnings(action="ignore", category=category):
        yield


@contextmanager
def suppress_stdout() -> Iterator[None]:
    """Discard what is printed inside the block."""
    with PROCESS_STATE_LOCK, redirect_stdout(None):
        yield
