"""The `fmc` command: arguments and messages. Each command imports only what it needs."""

import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn, cast

import typer

app = typer.Typer(
    help="Make vision models survive rotation, color casts and unusual viewpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DataOption = Annotated[
    Path | None, typer.Option("--data", envvar="FMC_DATA", help="The data directory.")
]
OutputOption = Annotated[Path, typer.Option("--out", help="The output directory.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The random seed.")]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", help="A timm name, owner/name or a directory. By default resnet50.a1_in1k."
    ),
]
ClassNamesOption = Annotated[
    str | None,
    typer.Option(
        "--class-names",
        help="Comma-separated names, or a file with one per line. They are the classes of "
        "zero-shot CLIP or, with --model, the names of its outputs.",
    ),
]
ProbeOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this probe, from fit-probe.")
]
RayOption = Annotated[
    str | None,
    typer.Option("--ray", envvar="FMC_RAY", metavar="ADDRESS", help="Run on this Ray cluster."),
]


@app.command("fix")
def fix_images(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An image or a directory.")],
    output_directory: OutputOption,
    rotation: Annotated[str, typer.Option(help="4 (multiples of 90°), 8, any or off.")] = "4",
    color: Annotated[bool, typer.Option("--color", help="Also correct color casts.")] = False,
    bake: Annotated[
        bool, typer.Option("--bake", help="Rotate the pixels instead of the orientation metadata.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would change, and write nothing.")
    ] = False,
    probe: ProbeOption = None,
    ray_address: RayOption = None,
) -> None:
    """Write corrected copies of photos, with a report. A stopped run resumes."""
    from fmc_utils.tools.fix.pipeline import run_fix
    from fmc_utils.tools.fix.prediction import Options
    from fmc_utils.tools.fix.summary import format_errors, format_summary

    os.environ["FMC_RAY"] = ray_address or ""
    options = Options(rotation.lower(), color, bake, probe)
    result = run_fix(source, output_directory, options, dry_run)
    errors = format_errors(result)
    for line in errors:
        print(line, file=sys.stderr)
    for line in format_summary(result, output_directory, dry_run):
        print(line)
    raise typer.Exit(1 if errors else 0)


@app.command("export")
def export_network(
    output_path: Annotated[Path, typer.Option("--out", help="The .onnx file to write.")],
    rotation: Annotated[int, typer.Option(help="4 (multiples of 90°) or 8 (of 45°).")] = 4,
    probe: ProbeOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Write the orientation network, with its preprocessing, as one ONNX file."""
    if output_path.is_dir() or (output_path.exists() and not force):
        raise FileExistsError(f"{output_path} exists: choose another --out, or pass --force.")
    from fmc_utils.tools.export import export_onnx

    export_onnx(output_path, rotation, probe or "upright")
    print(f"Wrote {output_path}.")


@app.command("train-text")
def train_text_network(
    photo_directories: Annotated[list[Path], typer.Argument(help="Directories of photos.")],
    fonts: Annotated[Path, typer.Option(help="A directory of fonts.")],
    texts: Annotated[Path, typer.Option(help="A directory of gettext catalogs.")],
    output_path: Annotated[Path, typer.Option("--out", help="The .safetensors file to write.")],
    steps: Annotated[int, typer.Option(help="Batches of 128 tiles.")] = 6000,
    seed: SeedOption = 0,
) -> None:
    """Train the network that orients pages in fmc fix. A stopped run resumes."""
    if output_path.exists():
        raise FileExistsError(f"{output_path} exists: remove it, or choose another --out.")
    from fmc_utils.datasets.images import folder_photos
    from fmc_utils.datasets.synthetic_pages import TextSource
    from fmc_utils.training.text_orientation import train_text_orientation

    photos = [photo for directory in photo_directories for photo in folder_photos(directory)]
    source = TextSource(fonts, texts)
    checkpoint = output_path.with_suffix(".checkpoint")
    network = train_text_orientation(source, photos, steps, checkpoint, seed)
    description = f"{steps} steps with seed {seed}, on {len(source.words)} scripts."
    network.save(output_path, description)
    checkpoint.unlink(missing_ok=True)
    print(f"Wrote {output_path}: {description}")


@app.command("figures")
def build_figures(
    notebooks: Annotated[
        list[str] | None, typer.Argument(help="Numbers, names or paths. All by default.")
    ] = None,
    profile: Annotated[str, typer.Option(help="demo, study or paper.")] = "demo",
    data_directory: DataOption = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Results are written to OUT/PROFILE.")
    ] = Path("figures"),
    assignments: Annotated[
        list[str] | None, typer.Option("--parameter", "-p", help="NAME=VALUE. Repeatable.")
    ] = None,
    ray_address: RayOption = None,
) -> None:
    """Run notebooks headless, and rebuild their figures. A stopped run resumes."""
    from fmc_utils.experiments import notebook_runner

    os.environ["FMC_RAY"] = ray_address or ""  # the notebooks' kernels inherit it
    paths = notebook_runner.find_notebooks(notebooks or [])
    parameters = notebook_runner.parse_parameters(assignments or [])
    for path in notebook_runner.run_notebooks(
        paths, profile, data_directory, output_directory, parameters
    ):
        print(f"Finished {path}")


@app.command("download")
def download_datasets(
    data_directory: Annotated[
        Path, typer.Option("--data", envvar="FMC_DATA", help="The data directory to fill.")
    ],
    names: Annotated[
        list[str] | None, typer.Argument(help="Its subdirectories. All by default.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="The complete data sets, for the paper profile.")
    ] = False,
) -> None:
    """Download the public data sets that the study profile reads."""
    from fmc_utils.datasets.download import download_data

    for line in download_data(data_directory.expanduser(), names or [], full):
        print(line)


@app.command("bench")
def run_benchmarks(
    data_directory: DataOption = None,
    image_count: Annotated[
        int, typer.Option("--n", "-n", min=1, help="The number of images.")
    ] = 100,
    families: Annotated[
        list[str] | None,
        typer.Option("--family", help="Only rotation, upright, color, diffusion or attack."),
    ] = None,
    methods: Annotated[
        list[str] | None, typer.Option("--method", help="Only this row, such as ours. Repeatable.")
    ] = None,
    seed: SeedOption = 0,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", help="Also write the table to this file.")
    ] = None,
) -> None:
    """Print accuracy and speed beside the paper's method and the baselines, from one run."""
    import pandas as pd

    from fmc_utils.benchmarking import runner

    summaries = []
    for family, family_methods in runner.select_methods(families or [], methods or []).items():
        summary, report = runner.run_benchmark(
            family, family_methods, data_directory, image_count, seed
        )
        summaries.append(summary)
        print(report)
    if csv_path:
        csv_path.parent.mkdir(parents=True, exist_ok=True)
        pd.concat(summaries).to_csv(csv_path, index=False, float_format="%.6g")


@app.command("fit-probe")
def fit_and_save_probe(
    directories: Annotated[
        list[Path], typer.Argument(help="Directories of upright, correctly colored images.")
    ],
    output_path: Annotated[Path, typer.Option("--out", help="The .safetensors file to write.")],
    kind: Annotated[str, typer.Option(help="upright, quarter, color or contrast.")] = "upright",
    seed: SeedOption = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Fit a probe on your own unlabelled images, for fmc.load_probe(OUT)."""
    if output_path.is_dir() or (output_path.exists() and not force):
        raise FileExistsError(
            f"{output_path} exists: choose another --out, or pass --force to replace a file."
        )
    from fmc_utils.canonicalization.probes.loading import fit_probe
    from fmc_utils.canonicalization.probes.serialization import ProbeKind

    output_path.parent.mkdir(parents=True, exist_ok=True)
    probe = fit_probe(*directories, kind=cast(ProbeKind, kind), seed=seed)  # validates kind
    probe.save(output_path)
    print(f"Wrote {output_path}. {probe.description}")


@app.command("audit")
def audit_object(
    path: Annotated[Path, typer.Argument(metavar="OBJECT", help="A mesh, or a saved field.")],
    label: Annotated[str, typer.Option(help="The object's class, by name or index.")],
    output_directory: OutputOption,
    model: ModelOption = None,
    class_names: ClassNamesOption = None,
    up: Annotated[str, typer.Option(help="The file's up axis: x, y, z, -x, -y or -z.")] = "y",
    budget: Annotated[int, typer.Option(min=1, help="The attack's number of renders.")] = 600,
    step: Annotated[int, typer.Option(min=1, help="The map's cell size, in degrees.")] = 15,
    seed: SeedOption = 0,
) -> None:
    """Find the viewpoints of a 3D object that fool a classifier."""
    from fmc_utils.rendering.camera import UpAxis
    from fmc_utils.rendering.loading import load_object
    from fmc_utils.robustness.loading import load_command_classifier
    from fmc_utils.tools import audit

    audit.validate_output_directory(output_directory)
    renderable = load_object(path, cast(UpAxis, up))  # load_object validates it
    classifier, names = load_command_classifier(model, class_names)
    result = audit.audit(renderable, classifier, label, names, budget, step, seed=seed)
    result.save(output_directory)
    print(f"{result.summary}\nWrote {', '.join(audit.OUTPUT_FILENAMES)} to {output_directory}.")


@app.command("evaluate")
def evaluate_classifier(
    directory: Annotated[Path, typer.Argument(help="Has one subdirectory of images per class.")],
    output_directory: OutputOption,
    model: ModelOption = None,
    class_names: ClassNamesOption = None,
    family: Annotated[str, typer.Option(help="rotation, color or contrast.")] = "rotation",
    angle_count: Annotated[
        int, typer.Option("--angles", min=2, help="The number of angles of the rotation family.")
    ] = 8,
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", help="Only averaging, FMC, ours or oracle. Repeatable."),
    ] = None,
    image_count: Annotated[
        int | None, typer.Option("--n", "-n", min=1, help="The number of images. All by default.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=1, help="The side of the crops. By default the model's.")
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Measure a classifier's accuracy under corruptions, with each defense. A rerun resumes."""
    from fmc_utils.models.clip import ZeroShot
    from fmc_utils.robustness import loading, report
    from fmc_utils.robustness.evaluate import evaluate_robustness

    output_directory = output_directory.expanduser()
    report.validate_output_directory(output_directory)
    loading.validate_directories(directory, output_directory)
    selected_family = loading.create_family(family, angle_count)
    classifier, names = loading.load_command_classifier(model, class_names)
    has_names = names != [str(index) for index in range(len(names))]
    result = evaluate_robustness(
        classifier,
        directory,
        selected_family,
        class_names=names if has_names or class_names else None,
        methods=methods,
        clip=classifier.clip if isinstance(classifier, ZeroShot) else None,
        image_count=image_count,
        size=size or loading.get_input_size(classifier),
        seed=seed,
        cache_directory=output_directory / ".store",
    )
    result.save(output_directory)
    print(f"{result.summary}\n\nWrote {', '.join(report.OUTPUT_FILENAMES)} to {output_directory}.")


@app.command("bench-render")
def benchmark_renderer(
    data_directory: DataOption = None,
    object_count: Annotated[
        int | None, typer.Option("--n", "-n", min=1, help="The number of objects.")
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Print the throughput of the renderer, and of the classifier that it feeds."""
    from fmc_utils.benchmarking import runner
    from fmc_utils.datasets.demo import demo_objects
    from fmc_utils.datasets.objects import labelled_objects

    assets = labelled_objects(data_directory) if data_directory else list(demo_objects().values())
    print(runner.run_render_benchmark(assets, object_count, seed))


@app.command("bench-fix")
def benchmark_fix(
    data_directory: DataOption = None,
    image_count: Annotated[
        int | None, typer.Option("--n", "-n", min=0, help="The number of images for accuracy.")
    ] = None,
    file_count: Annotated[
        int, typer.Option("--files", min=0, help="The number of files for speed and memory.")
    ] = 200,
    megapixels: Annotated[float, typer.Option(min=0.01, help="The size of those files.")] = 12,
    image_directory: Annotated[
        Path | None, typer.Option("--images", help="Upright images to use in place of ImageNet's.")
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Print the accuracy, speed and memory of fmc fix. A count of 0 skips that part."""
    from fmc_utils.benchmarking import fix
    from fmc_utils.datasets.demo import list_labelled_photos
    from fmc_utils.datasets.images import folder_photos

    photos = (
        folder_photos(image_directory) if image_directory else list_labelled_photos(data_directory)
    )
    if file_count:
        print(fix.measure_speed(photos, file_count, megapixels, seed))
    if image_count != 0:
        held_out_photos = photos if image_directory else fix.exclude_tuning_photos(photos)
        print(*fix.measure_accuracy(held_out_photos, image_count, seed), sep="\n")


def main() -> None:
    """Run the command, and print an expected failure as one line without a traceback."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        app()
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"Error: {error}")


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Unwind the stack, so that a command can clean up. A second signal ends the process."""
    signal.signal(signal_number, signal.SIG_DFL)
    raise SystemExit(128 + signal_number)
