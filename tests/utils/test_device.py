import pytest
import torch

from fmc_utils.utils.device import make_training_autocast, runtime


@pytest.mark.parametrize(
    ("cpu", "onednn", "expected"),
    [
        ({"amx_bf16": True}, True, "bf16"),
        ({"avx512_bf16": True}, True, "bf16"),
        ({"avx512_bf16": True}, False, "fp32"),  # ONEDNN_MAX_CPU_ISA=AVX2
        ({"avx512_f": True}, True, "fp32"),  # bf16 would be emulated
        ({"avx2": True}, False, "fp32"),
        ({"neon": True}, False, "fp32"),
    ],
)
def test_runtime_selects_bf16_only_with_native_support(monkeypatch, cpu, onednn, expected):
    monkeypatch.setenv("FMC_DEVICE", "cpu")
    monkeypatch.delenv("FMC_PRECISION", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn)
    assert runtime().precision == expected


@pytest.mark.parametrize(
    ("accelerator", "capability", "expected"),
    [("cuda", (9, 0), ("fp16", 128)), ("cuda", (6, 1), ("fp32", 128)), ("mps", None, ("fp32", 32))],
)
def test_runtime_prefers_an_accelerator(monkeypatch, accelerator, capability, expected):
    for name in "FMC_DEVICE", "FMC_PRECISION", "FMC_BATCH_SIZE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda **_: torch.device(accelerator)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = runtime()
    assert (settings.device.type, settings.precision, settings.batch_size) == (
        accelerator,
        *expected,
    )


@pytest.mark.parametrize("name", ["FMC_DEVICE", "FMC_PRECISION", "FMC_BATCH_SIZE"])
def test_runtime_names_an_invalid_environment_variable(monkeypatch, name):
    monkeypatch.setenv(name, "-3")
    with pytest.raises(ValueError, match=name):
        runtime()


def test_runtime_selects_settings_for_the_given_device(monkeypatch):
    monkeypatch.setenv("FMC_DEVICE", "cpu")
    monkeypatch.delenv("FMC_PRECISION", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    settings = runtime(device="cuda:1")
    assert settings.device == torch.device("cuda", 1)
    assert settings.precision == "fp16"
    with pytest.raises(ValueError, match=r"device .* got 'gpu'"):
        runtime(device="gpu")


@pytest.mark.parametrize(
    ("precision", "capability", "expected"),
    [("fp16", (9, 0), True), ("fp16", (7, 0), False), ("fp32", (9, 0), False)],
)
def test_training_autocast_on_cuda_needs_native_bf16(monkeypatch, precision, capability, expected):
    monkeypatch.setenv("FMC_DEVICE", "cuda")
    monkeypatch.setenv("FMC_PRECISION", precision)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "autocast", lambda *arguments: arguments)
    assert make_training_autocast() == ("cuda", torch.bfloat16, expected)
