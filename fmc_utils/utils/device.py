"""Select the device, the precision and the batch size."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor, nn

type Precision = Literal["fp32", "fp16", "bf16"]
type Device = torch.device | str

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ACCELERATOR_BATCH_SIZES = {"cuda": 128, "mps": 32}
CPU_BATCH_SIZE = 16
VOLTA_CAPABILITY = (7, 0)
AMPERE_CAPABILITY = (8, 0)  # the first with native bf16
_META_LOCK = threading.Lock()  # a device context saves and restores a global of torch


@dataclass(frozen=True)
class Runtime:
    """The settings that models run with. `str` of it describes the hardware for a report.

    Attributes:
        device: The device that models are loaded on.
        precision: The precision of their weights and activations.
        batch_size: The number of 224 × 224 images in one forward pass.
    """

    device: torch.device
    precision: Precision
    batch_size: int

    @property
    def dtype(self) -> torch.dtype:
        """The torch dtype of `precision`."""
        return PRECISIONS[self.precision]

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        cpu_name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
        if self.device.type == "mps":
            return f"{cpu_name}, GPU, {self.precision}"
        thread_count = torch.get_num_threads()
        unit = "thread" if thread_count == 1 else "threads"
        return f"{cpu_name}, {thread_count} {unit}, {self.precision}"


def runtime(precision: Precision | None = None, device: Device | None = None) -> Runtime:
    """Return the fastest settings for this machine.

    The environment variables FMC_DEVICE, FMC_PRECISION and FMC_BATCH_SIZE override them.

    Args:
        precision: "fp32", "fp16" or "bf16". It takes priority over FMC_PRECISION.
        device: The device to choose the settings for. It takes priority over FMC_DEVICE.

    Returns:
        The `device`, `precision`, `dtype` and `batch_size` that loaders use.

    Raises:
        ValueError: If `precision`, `device` or one of the environment variables is invalid.
    """
    device = _select_device(device)
    precision_name = precision or os.getenv("FMC_PRECISION") or _get_fastest_precision(device)
    if precision_name not in PRECISIONS:
        raise ValueError(
            f"precision (FMC_PRECISION) must be fp32, fp16 or bf16, got {precision_name!r}"
        )
    return Runtime(device, cast("Precision", precision_name), _select_batch_size(device))


def _select_device(device: Device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name = device or os.getenv("FMC_DEVICE") or str(accelerator or "cpu")
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"device (FMC_DEVICE) must be cpu, mps, cuda or cuda:N, got {name!r}"
        ) from None


def _select_batch_size(device: torch.device) -> int:
    override = os.getenv("FMC_BATCH_SIZE")
    if not override:
        return ACCELERATOR_BATCH_SIZES.get(device.type, CPU_BATCH_SIZE)
    if not override.isdecimal() or int(override) < 1:
        raise ValueError(f"FMC_BATCH_SIZE must be a positive integer, got {override!r}")
    return int(override)


def _get_fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":  # fp16 has three more mantissa bits than bf16, and Volta supports it
        return "fp16" if torch.cuda.get_device_capability(device) >= VOLTA_CAPABILITY else "fp32"
    if device.type == "cpu":  # without these instructions bf16 is emulated, and slower than fp32
        capabilities = torch.cpu.get_capabilities()
        has_native_bf16 = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
        if has_native_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return "bf16"
    return "fp32"


def get_peak_memory_gb(children: bool = False) -> float:
    """Return the peak resident memory of this process, or of its largest child, in GB."""
    import resource  # unavailable on Windows

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * bytes_per_unit / 1e9


def make_training_autocast() -> torch.autocast:
    """Return the autocast context for training: bf16 only, which needs no loss scaling.

    It is enabled if the runtime's precision is bf16, or fp16 on a GPU that also has bf16.
    """
    settings = runtime()
    is_enabled = settings.precision == "bf16"
    if settings.precision == "fp16" and settings.device.type == "cuda":
        is_enabled = torch.cuda.get_device_capability(settings.device) >= AMPERE_CAPABILITY
    return torch.autocast(settings.device.type, torch.bfloat16, is_enabled)


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's global generator inside the block, and restore its state afterwards.

    This swaps process-wide state. The package's own code passes a `torch.Generator` instead.
    """
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def build_on_meta[T: nn.Module](build: Callable[[], T]) -> T:
    """Call `build` on the meta device, where initializing weights draws no random numbers."""
    with _META_LOCK, torch.device("meta"):
        return build()


def build_initialized[T: nn.Module](build: Callable[[], T], generator: torch.Generator) -> T:
    """Build a network on the CPU, with torch's default initialization drawn from `generator`.

    Args:
        build: Constructs the network, of linear, convolution and batch norm layers.
        generator: Used in place of the global random number generator.

    Returns:
        The network, with the weights that the global generator would give in the same state.
    """
    network = build_on_meta(build).to_empty(device="cpu")
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, math.sqrt(5), generator=generator)
            if layer.bias is not None:
                bound = 1 / math.sqrt(layer.weight[0].numel())
                nn.init.uniform_(layer.bias, -bound, bound, generator)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.reset_parameters()
    return network


def supports_float64(device: torch.device) -> bool:
    """Return whether `device` is known to have float64, which MPS lacks."""
    return device.type in ("cpu", "cuda")


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, as float32 if it is float64 and the device lacks that."""
    if tensor.dtype == torch.float64 and not supports_float64(device):
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")
