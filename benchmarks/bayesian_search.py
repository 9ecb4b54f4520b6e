"""Compare `Bayesian()` with a one-image loop on the bayesian-optimization library, on color casts.

    python benchmarks/bayesian_search.py [--data DIRECTORY] [-n COUNT]

Both start from the same 15 points, scored in one call, and take 20 steps on the same CLIP energy.
They alternate on each batch, so that a change in the machine's load affects them equally.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, cycle, islice, product

import numpy as np
import pandas as pd
import torch
from bayes_opt import BayesianOptimization
from bayes_opt.acquisition import ExpectedImprovement
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import RBF
from torch import Tensor
from tqdm import tqdm

import fmc_utils as fmc
from fmc_utils.benchmarking.suites import BENCHMARK_SUITES, load_class_energy
from fmc_utils.canonicalization.acquisition import resolve_counts
from fmc_utils.evaluation.statistics import compute_confidence_interval, ratio
from fmc_utils.utils.process_state import suppress_warnings

FAMILY = fmc.ColorCast(highlights=False)
SEARCH = fmc.Bayesian()
DEFAULT_IMAGE_COUNT = 24
BATCH_SIZE = 4  # small, because the intervals of the times resample batches
ERROR_HEADINGS = {"chroma_error": "mean color error", "light_error": "mean light error, °"}

type Params = Sequence[float]
type Method = Callable[[list[Tensor], fmc.Energy], list[Params]]


class TimedEnergy(fmc.Energy):
    """An energy that accumulates the time spent on building and scoring candidates."""

    def __init__(self, energy: fmc.Energy) -> None:
        super().__init__(energy, energy.size, energy.temperature)
        self.energy = energy
        self.seconds = 0.0

    def score(self, images: Sequence[Tensor], family: fmc.Family, params: Tensor) -> Tensor:
        """Time the wrapped energy's `score`."""
        return self._time_call(partial(self.energy.score, images, family, params))

    def score_paired(self, images: Sequence[Tensor], family: fmc.Family, params: Tensor) -> Tensor:
        """Time the wrapped energy's `score_paired`."""
        return self._time_call(partial(self.energy.score_paired, images, family, params))

    def _time_call(self, compute_energies: Callable[[], Tensor]) -> Tensor:
        start_time = time.perf_counter()
        energies = compute_energies().cpu()  # waits for the device
        self.seconds += time.perf_counter() - start_time
        return energies


def search_with_library(image: Tensor, energy: fmc.Energy) -> Params:
    """Return the best (u, v) that `BayesianOptimization` finds with the settings of `SEARCH`."""
    optimizer = BayesianOptimization(
        None,
        {"u": (-1, 1), "v": (-1, 1)},
        ExpectedImprovement(xi=0),
        random_state=SEARCH.seed,
        verbose=0,
        allow_duplicate_points=True,
    )
    optimizer.set_gp_params(kernel=RBF(SEARCH.length))

    def register_points(points: np.ndarray) -> None:
        values = energy.score([image], FAMILY, torch.tensor(points))[0].tolist()
        for point, value in zip(points, values, strict=True):
            optimizer.register(point, -value)  # the library maximizes

    random_count, step_count = resolve_counts(SEARCH.grid, SEARCH.random, SEARCH.steps, 2)
    grid_points = list(product(np.linspace(-1, 1, SEARCH.grid), repeat=2))
    random_points = np.random.default_rng(SEARCH.seed).uniform(-1, 1, (random_count, 2))
    register_points(np.vstack([grid_points, random_points]))
    with suppress_warnings(ConvergenceWarning):  # the length scale may reach its bound
        for _ in range(step_count):
            register_points(optimizer.space.params_to_array(optimizer.suggest())[None])
    return optimizer.space.params[optimizer.space.target.argmax()].tolist()


def run_library_loop(images: list[Tensor], energy: fmc.Energy) -> list[Params]:
    """Search one image at a time with the library."""
    return [search_with_library(image, energy) for image in images]


def run_batched_search(images: list[Tensor], energy: fmc.Energy) -> list[Params]:
    """Search all images together through `canonicalize`."""
    return fmc.canonicalize(images, FAMILY, energy, SEARCH, gate=False).params.tolist()


METHODS: dict[str, Method] = {"library": run_library_loop, "batched": run_batched_search}


def measure_methods(
    cases: Sequence[tuple[Tensor, Params]], energy: fmc.Energy
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run `METHODS` on (image, cast) pairs, and return errors by image and timings by batch."""
    errors = []
    timings = []
    for batch in tqdm(list(batched(cases, BATCH_SIZE, strict=False)), "batches"):
        for name, method in METHODS.items():
            timed_energy = TimedEnergy(energy)
            start_time = time.perf_counter()
            corrections = method([image for image, _ in batch], timed_energy)
            seconds = time.perf_counter() - start_time
            timings.append([name, len(batch), seconds, seconds - timed_energy.seconds])
            for (_, cast), params in zip(batch, corrections, strict=True):
                errors.append({"method": name, **fmc.cast_scores(cast, params)})
    timing_columns = ["method", "images", "seconds", "process_seconds"]
    return pd.DataFrame(errors), pd.DataFrame(timings, columns=timing_columns)


def format_interval(interval: tuple[float, float, float]) -> str:
    """Format an estimate and its bounds."""
    estimate, low, high = interval
    return f"{estimate:z.3f} [{low:z.3f}, {high:z.3f}]"


def format_report(errors: pd.DataFrame, timings: pd.DataFrame) -> str:
    """Tabulate the output of `measure_methods`, with the paired differences and the speed ratio."""
    table: dict[str, dict[str, str]] = {}
    for measure, heading in ERROR_HEADINGS.items():
        values = {name: errors[measure][errors["method"] == name].to_numpy() for name in METHODS}
        values["batched − library"] = values["batched"] - values["library"]
        table[heading] = {
            name: format_interval(compute_confidence_interval(column))
            for name, column in values.items()
        }

    method_timings = {name: timings[timings["method"] == name] for name in METHODS}
    for heading, numerator, denominator in [
        ("seconds per image", "seconds", "images"),
        ("GP's fraction of the time", "process_seconds", "seconds"),
    ]:
        table[heading] = {
            name: format_interval(ratio(rows[numerator], rows[denominator]))
            for name, rows in method_timings.items()
        }
    speedup = ratio(method_timings["library"]["seconds"], method_timings["batched"]["seconds"])
    return f"{pd.DataFrame(table).T.to_string(na_rep='')}\n\nSpeed-up: {format_interval(speedup)}"


def main() -> None:
    """Run the benchmark and print its report."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="the data directory; by default, the demo photos")
    parser.add_argument("-n", type=int, default=DEFAULT_IMAGE_COUNT, help="the number of casts")
    arguments = parser.parse_args()
    if arguments.n < 1:
        parser.error(f"-n must be a positive integer, got {arguments.n}")

    suite = BENCHMARK_SUITES["color"]
    photos = suite.select_items(arguments.data, arguments.n, SEARCH.seed)
    rng = np.random.default_rng(SEARCH.seed + 1)  # with the same seed, casts equal initial points
    cases = [suite.make_case(photo, rng) for photo in islice(cycle(photos), arguments.n)]
    energy = load_class_energy()
    energy(cases[0][0])  # warm-up

    print(format_report(*measure_methods(cases, energy)))
    print(
        f"n = {len(cases)} casts, half clipped, of {len(photos)} photos at 224 px, in batches of "
        f"{BATCH_SIZE}. 95% intervals: errors resample casts, and times resample batches.\n"
        "The color error is in log-chroma. The GP's time is all time outside the energy.\n"
        f"CLIP ViT-B/32 with the ImageNet classes. {fmc.runtime()}."
    )


if __name__ == "__main__":
    main()
