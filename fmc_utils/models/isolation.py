"""Construct networks without a change to the process's random state or library settings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

# transformers, diffusers and timm replace module attributes (those of torch.nn.init, for example)
# during construction. Concurrent constructions would restore each other's replacements.
_CONSTRUCTION_LOCK = threading.RLock()


@contextmanager
def isolate_construction() -> Iterator[None]:
    """Serialize network construction, and initialize weights from a private generator.

    `torch.random.fork_rng` would instead rewind the global generator under other threads.
    """
    with _CONSTRUCTION_LOCK, _PrivateGeneratorMode():
        yield


@contextmanager
def hide_transformers_progress() -> Iterator[None]:
    """Hide transformers' progress bars in the calling thread only."""
    from transformers.utils import logging

    thread_id = threading.get_ident()

    def create_bar(factory: Callable[..., object], args: tuple, kwargs: dict) -> object:
        if threading.get_ident() == thread_id:
            return logging.EmptyTqdm(*args, **kwargs)
        if previous_hook is not None:
            return previous_hook(factory, args, kwargs)
        return factory(*args, **kwargs)

    with _CONSTRUCTION_LOCK:
        previous_hook = None
        previous_hook = logging.set_tqdm_hook(create_bar)
        try:
            yield
        finally:
            logging.set_tqdm_hook(previous_hook)


class _PrivateGeneratorMode(TorchDispatchMode):
    """Passes its own generator to the calling thread's random operators."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(
        self, func: OpOverload, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None or not _accepts_generator(func):
            return func(*args, **kwargs)
        device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(0)
        return func.overloadpacket(*args, **kwargs | {"generator": self.generators[device]})


def _accepts_generator(operator: OpOverload) -> bool:
    """Whether `operator` is random, and it or another of its overloads takes a generator."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    packet = operator.overloadpacket
    schemas = (getattr(packet, name)._schema for name in packet.overloads())
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)
