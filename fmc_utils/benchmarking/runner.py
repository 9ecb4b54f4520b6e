"""Measure the speed and accuracy of our methods and their baselines in the same run."""

import math
import time
from collections.abc import Sequence
from itertools import batched, cycle, islice
from typing import Literal

import pandas as pd
from tqdm import tqdm

from fmc_utils.benchmarking.suites import BENCHMARK_SUITES, get_reference_classifier
from fmc_utils.datasets.objects import Asset
from fmc_utils.datasets.sampling import item_rng, sample
from fmc_utils.evaluation.statistics import ratio, summarize, tabulate
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.device import get_peak_memory_gb, runtime
from fmc_utils.utils.files import PathLike

SECONDS_PER_HOUR = 3600
MIN_BATCH_COUNT = 4  # the intervals of the speeds resample batches
MEASURE_HEADINGS = {
    "exact": "exact pose %",
    "error": "mean error °",
    "light_error": "mean light error °",
    "top1": "ResNet-50 top-1 %",
    "success": "success %",
    "entropy": "entropy, nats",
}


def select_methods(families: Sequence[str], methods: Sequence[str]) -> dict[str, list[str]]:
    """Resolve the `--family` and `--method` options.

    Args:
        families: Keys of `BENCHMARK_SUITES`. If empty, all families are selected.
        methods: Names of methods. If empty, all methods are selected.

    Returns:
        The selected methods of each selected family, without the families that have none.

    Raises:
        ValueError: If a family is unknown, or none of the selected families has a method.
    """
    for family in families:
        if family not in BENCHMARK_SUITES:
            raise ValueError(f"family must be one of {list(BENCHMARK_SUITES)}, got {family!r}.")
    suites = {family: BENCHMARK_SUITES[family] for family in families or BENCHMARK_SUITES}
    known_methods = list(dict.fromkeys(name for suite in suites.values() for name in suite.methods))
    for method in methods:
        if method not in known_methods:
            raise ValueError(f"method must be one of {known_methods}, got {method!r}.")
    methods_by_family = {
        family: [name for name in suite.methods if not methods or name in methods]
        for family, suite in suites.items()
    }
    return {family: names for family, names in methods_by_family.items() if names}


def run_benchmark(
    family: str,
    method_names: Sequence[str],
    data_directory: PathLike | None,
    image_count: int,
    seed: int = 0,
) -> tuple[pd.DataFrame, str]:
    """Measure the accuracy and speed of one suite's methods.

    The methods are interleaved on each batch, so that a change in the machine's load affects them
    equally. Loading models, reading files and scoring are not timed.

    Args:
        family: A key of `BENCHMARK_SUITES`.
        method_names: Keys of that suite's `methods`.
        data_directory: The data directory, or None for the demo's items.
        image_count: The number of inputs, before division by the suite's `item_count_divisor`.
            If there are too few items, they repeat with new corruptions.
        seed: The seed of the sample and of the corruptions.

    Returns:
        A table in the format of `summarize`, with a `family` column, and a report to print.
    """
    suite = BENCHMARK_SUITES[family]
    input_count = max(1, image_count // suite.item_count_divisor)
    items = suite.select_items(data_directory, input_count, seed)
    methods = {name: suite.methods[name]() for name in method_names}
    is_attack = isinstance(items[0], Asset)
    if is_attack:  # its warm-up time is negligible
        batch_size = 1
    else:
        batch_size = min(runtime().batch_size, max(1, input_count // MIN_BATCH_COUNT))
        for method in methods.values():
            warmup_input, _ = suite.make_case(items[0], item_rng("", seed))
            method([warmup_input])

    rows = []
    timings = []
    batches = batched(enumerate(islice(cycle(items), input_count)), batch_size, strict=False)
    for batch in tqdm(batches, family, total=math.ceil(input_count / batch_size), mininterval=1):
        cases = []
        for index, item in batch:
            repetition = index // len(items)
            cases.append(suite.make_case(item, item_rng(item.name, seed, repetition)))
        timing = {"images": float(len(batch))}
        for name, method in methods.items():
            start_time = time.perf_counter()
            predictions = list(method([method_input for method_input, _ in cases]))
            timing[name] = time.perf_counter() - start_time
            for (_, item), (_, target), prediction in zip(batch, cases, predictions, strict=True):
                scores = suite.score(item, target, prediction)
                rows.append({"item": item.name, "method": name, **scores})
        timings.append(timing)

    results = pd.DataFrame(rows)
    measures = list(results.columns.drop(["item", "method"]))
    accuracies = summarize(results, ["method"], measures)
    speeds = summarize_speeds(
        pd.DataFrame(timings), suite.baseline, "attacks/hour" if is_attack else "images/s"
    )
    summary = pd.concat([accuracies, speeds])
    summary.insert(0, "family", family)
    source = (
        "from the data directory" if data_directory else "demo items, too few to estimate accuracy"
    )
    report = (
        f"{_format_summary(summary)}\n\n"
        f"n = {input_count} inputs, of {len(items)} {source}; 95% intervals.\n"
        f"{suite.legend}\n"
        f"{runtime()}. Peak memory so far {get_peak_memory_gb():.2f} GB.\n"
    )
    return summary, report


def run_render_benchmark(
    assets: Sequence[Asset], object_count: int | None = None, seed: int = 0
) -> str:
    """Time the renderer and ResNet-50 on one batch of random viewpoints per object.

    Args:
        assets: The objects to sample from. Loading them is not timed.
        object_count: The number to sample, or None for all.
        seed: The seed of the sample and of the viewpoints.

    Returns:
        A report to print.
    """
    viewpoints = Ranges().sample(runtime().batch_size, seed)
    classifier = get_reference_classifier()
    classifier(assets[0].load().render(viewpoints))  # warm-up
    rows = []
    for asset in tqdm(
        sample(assets, object_count, seed, allow_fewer=True), "objects", mininterval=1
    ):
        renderable = asset.load()
        renderable.render(viewpoints[0], size=1)  # builds the acceleration structure
        start_time = time.perf_counter()
        images = renderable.render(viewpoints)
        render_end_time = time.perf_counter()
        classifier(images)
        end_time = time.perf_counter()
        rows.append(
            {
                "images": float(len(viewpoints)),
                "renderer": render_end_time - start_time,
                "ResNet-50": end_time - render_end_time,
            }
        )
    timings = pd.DataFrame(rows)
    render_rates = timings["images"] / timings["renderer"]
    return (
        f"{_format_summary(summarize_speeds(timings, 'ResNet-50'))}\n\n"
        f"n = {len(timings)} objects, {len(viewpoints)} views of each at 224 px; 95% intervals.\n"
        f"By object, the renderer makes {render_rates.min():.0f} to {render_rates.max():.0f} "
        f"views a second, and {render_rates.median():.0f} at the median.\n"
        f"{runtime()}."
    )


def summarize_speeds(
    timings: pd.DataFrame, baseline: str, unit: Literal["images/s", "attacks/hour"] = "images/s"
) -> pd.DataFrame:
    """Compute throughputs and speed-ups, with 95% intervals from resampling the batches.

    Args:
        timings: One row per batch, with its number of inputs in the column `images`, and a column
            of seconds for each method. The method "none" is ignored.
        baseline: The method that speed-ups are relative to. They are omitted if it wasn't timed.
            No method is faster than "bare", so with it the inverse ratio is reported.
        unit: The unit of the throughput.

    Returns:
        A table in the format of `summarize`, in which `n` is the number of batches.
    """
    seconds_per_unit = SECONDS_PER_HOUR if unit == "attacks/hour" else 1
    scaled_counts = timings["images"] * seconds_per_unit
    rows = []
    for method in timings.columns.drop(["images", "none"], errors="ignore"):
        rows.append([method, unit, *ratio(scaled_counts, timings[method])])
        if baseline not in timings:
            continue
        if baseline == "bare":
            rows.append([method, "time against bare", *ratio(timings[method], timings[baseline])])
        else:
            rows.append([method, "speed-up", *ratio(timings[baseline], timings[method])])
    summary = pd.DataFrame(rows, columns=["method", "measure", "mean", "low", "high"])
    return summary.assign(n=len(timings))


def _format_summary(summary: pd.DataFrame) -> str:
    table = tabulate(summary, "method", "measure").rename(columns=MEASURE_HEADINGS)
    return str(table.rename_axis(index=None, columns=None).to_string())
