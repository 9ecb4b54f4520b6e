"""Canonicalization, attacks and fitting never modify process-wide state, even temporarily."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.canonicalization.probes import loading
from fmc_utils.canonicalization.probes.photometric_fitting import fit_fusion_network
from fmc_utils.models.base import ImageModel


def run_bayesian_search():
    image = torch.linspace(0, 1, 48).view(3, 4, 4)
    result = fmc.canonicalize(image, fmc.Contrast(), lambda x: x.mean((1, 2, 3)), fmc.Bayesian())
    return result.tried


def run_tuning():
    return fmc.tune(lambda weight: weight, {"weight": (0, 1)}, 13, start={"weight": 2})


def run_attack():
    views = fmc.Ranges().sample(20)
    return fmc.gmvfool(fmc.Pool(views, views), nn.Identity(), 0, 10).margins


def run_fusion_network_fit():
    inputs = torch.linspace(0, 1, 40).view(10, 2, 2)
    return fit_fusion_network(inputs, inputs[:, 0], inputs[:, 1], seed=0).state_dict()


def run_prlc_fit():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3), nn.Flatten())
    backbone = ImageModel(network, 8, [0.5] * 3, [0.5] * 3, precision="fp32")
    images = [fmc.demo_photos()[name] for name in ("cat", "coffee")]
    return fmc.Prlc(backbone, 1000, size=8).fit(images, epochs=2)


@pytest.mark.parametrize(
    "run", [run_bayesian_search, run_tuning, run_attack, run_fusion_network_fit, run_prlc_fit]
)
def test_concurrent_calls_match_a_serial_call_and_keep_global_state(run, capsys, recwarn):
    expected = run()
    stdout = sys.stdout
    filters = list(warnings.filters)
    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run) for _ in range(2)]
        while not all(future.done() for future in futures):
            assert sys.stdout is stdout
            assert torch.equal(torch.get_rng_state(), rng_state)
            time.sleep(0.002)
    for future in futures:
        torch.testing.assert_close(future.result(), expected, rtol=0, atol=0)
    assert warnings.filters == filters
    assert capsys.readouterr().out == ""
    assert [str(item.message) for item in recwarn if issubclass(item.category, UserWarning)] == []


@pytest.mark.parametrize("run", [run_bayesian_search, run_tuning])
def test_bayesian_optimization_never_swaps_the_warning_filters(run, monkeypatch):
    run()  # imports may swap them
    with monkeypatch.context() as patch:
        patch.setattr(warnings, "catch_warnings", None)
        run()


def test_default_probe_is_loaded_once_by_concurrent_callers(monkeypatch):
    def load_slowly(kind, precision):
        time.sleep(0.05)
        return fmc.Energy(len)

    monkeypatch.setattr(loading, "load_probe", load_slowly)
    monkeypatch.setattr(
        loading, "_load_bundled_probe", cache(loading._load_bundled_probe.__wrapped__)
    )
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(loading.get_default_probe, ["upright"] * 4))) == 1


def test_view_logits_keeps_a_shared_model_in_evaluation_mode_until_the_last_call_ends():
    second_started = threading.Event()
    first_finished = threading.Event()
    model = nn.Sequential(nn.BatchNorm1d(6)).double()

    class SecondObject:
        def render(self, views):
            second_started.set()
            assert first_finished.wait(10)
            return views

    class FirstObject:
        def render(self, views):
            self.future = pool.submit(fmc.view_logits, SecondObject(), model, views)
            assert second_started.wait(10)
            return views

    with ThreadPoolExecutor(1) as pool:
        first = FirstObject()
        fmc.view_logits(first, model, fmc.Ranges().sample(4))
        first_finished.set()
        first.future.result()
    assert model[0].training
    assert model[0].num_batches_tracked == 0
