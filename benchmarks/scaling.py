"""Time each feature on small and large inputs, through Python, the command line and a notebook.

    python benchmarks/scaling.py [WORD...]     # only the cases whose names contain one of the words

Each case runs in its own process. `cold` is the time from its start to the first result, with the
models on disk; `warm` is the time of the same call repeated. The inputs derive from a demo photo.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

import fmc_utils as fmc

START_TIME = time.perf_counter()  # fmc imports its libraries on first use
FAST_CALL_SECONDS = 1  # a faster call is repeated FAST_CALL_REPEAT_COUNT times
FAST_CALL_REPEAT_COUNT = 3
SLOW_CALL_SECONDS = 30  # a slower call is not repeated
COLOR_CAST_MATRIX = (0.6, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1.4, 0)  # 3 × 4, for `Image.convert`

type Call = Callable[[], object]


def make_image(height: int, angle: int = 0) -> Image.Image:
    """Resize a demo photo to 4:3 at `height` pixels, and rotate it by `angle` degrees."""
    pil_image = Image.open(fmc.demo_photos()["palace"].path)
    pil_image = pil_image.resize((height * 4 // 3, height))
    return pil_image.rotate(angle, expand=angle % 90 == 0)


def write_mesh(triangle_count: int) -> Path:
    """Write a torus of about `triangle_count` triangles to the working directory."""
    import trimesh

    section_count = round((triangle_count / 2) ** 0.5)
    path = Path("torus.glb")
    trimesh.creation.torus(1, 0.4, section_count, section_count).export(path)
    return path


def prepare_rotation(height: int, angle: int = 0, image_count: int | None = None) -> Call:
    """Return a call that canonicalizes the rotation of one image, or of `image_count` copies."""
    image = make_image(height, angle)
    inputs = [image] * image_count if image_count else image
    return lambda: fmc.canonicalize(inputs, fmc.Rotation(8))


def prepare_canonicalized_model(height: int) -> Call:
    """Return a call that classifies one upright image through `Canonicalized`."""
    model = fmc.Canonicalized(fmc.load_classifier(), fmc.Rotation(8))
    image = make_image(height)
    return lambda: model(image)


def prepare_color(height: int, image_count: int | None = None) -> Call:
    """Return a call that corrects the color cast of one image, or of `image_count` copies."""
    image = fmc.tint(make_image(height), (0.6, -0.4), clip=True)
    inputs = [image] * image_count if image_count else image
    return lambda: fmc.canonicalize(inputs, fmc.ColorCast())


def prepare_class_energy(class_count: int) -> Call:
    """Return a call that encodes `class_count` distinct class names, and uses their energy."""
    imagenet_names = fmc.get_imagenet_classes()
    clip = fmc.load_clip()
    image = make_image(224)
    class_names = []
    for index in range(class_count):
        repetition, class_index = divmod(index, len(imagenet_names))
        name = imagenet_names[class_index]
        class_names.append(f"{name} {repetition}" if repetition else name)
    return lambda: fmc.canonicalize(image, fmc.Rotation(8), fmc.ClassEnergy(clip, class_names))


def prepare_rendering(triangle_count: int) -> Call:
    """Return a call that loads a mesh and renders it from 100 viewpoints."""
    path = write_mesh(triangle_count)
    return lambda: fmc.load_object(path).render(fmc.Ranges().sample(100))


def prepare_command(*arguments: str | Path) -> Call:
    """Return a call that runs `fmc` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", "fmc_utils", *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def prepare_fix(height: int, *options: str) -> Call:
    """Return a call that runs `fmc fix` on one JPEG with a 90° rotation and a color cast."""
    # A repeated call resumes the finished run. `fmc bench-fix` measures throughput on many files.
    make_image(height, 90).convert("RGB", COLOR_CAST_MATRIX).save("photo.jpg")
    return prepare_command("fix", "photo.jpg", "--out", "out", *options)


CASES: dict[str, Callable[[], Call]] = {
    "rotation, 32 px": lambda: prepare_rotation(32),
    "rotation, 224 px": lambda: prepare_rotation(224),
    "rotation, 48 MP": lambda: prepare_rotation(6000),
    "rotation, 48 MP turned by 90°": lambda: prepare_rotation(6000, angle=90),
    "rotation, 48 MP turned by 45°": lambda: prepare_rotation(6000, angle=45),
    "rotation, 100 images": lambda: prepare_rotation(96, image_count=100),
    "rotation, 10,000 images": lambda: prepare_rotation(96, image_count=10_000),
    "Canonicalized, 224 px": lambda: prepare_canonicalized_model(224),
    "Canonicalized, 48 MP": lambda: prepare_canonicalized_model(6000),
    "color, 32 px": lambda: prepare_color(32),
    "color, 48 MP": lambda: prepare_color(6000),
    "color, 10,000 images": lambda: prepare_color(96, image_count=10_000),
    "FMC, 10 class names": lambda: prepare_class_energy(10),
    "FMC, 1,000 class names": lambda: prepare_class_energy(1000),
    "FMC, 20,000 class names": lambda: prepare_class_energy(20_000),
    "load and 100 views, 1,000 triangles": lambda: prepare_rendering(1000),
    "load and 100 views, 1M triangles": lambda: prepare_rendering(10**6),
    "fmc --help": lambda: prepare_command("--help"),
    "fmc fix, one 32 px photo": lambda: prepare_fix(32),
    "fmc fix, one 48 MP photo": lambda: prepare_fix(6000),
    "fmc fix --color, one 48 MP photo": lambda: prepare_fix(6000, "--color"),
    "fmc audit, 1M triangles": lambda: prepare_command(
        "audit", write_mesh(10**6), "--label", "bagel", "--out", "out"
    ),
    "fmc figures 00": lambda: prepare_command("figures", "00", "--out", "out"),
}


def time_call(call: Call) -> float:
    """Return the duration of `call()` in seconds."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def measure_case(name: str) -> None:
    """Run one case in this process, and print its cold and warm seconds and peak GB as JSON."""
    is_command = name.startswith("fmc")
    call = CASES[name]()
    first_seconds = time_call(call)
    cold_seconds = first_seconds if is_command else time.perf_counter() - START_TIME
    if first_seconds < FAST_CALL_SECONDS:
        repeat_count = FAST_CALL_REPEAT_COUNT
    elif first_seconds < SLOW_CALL_SECONDS:
        repeat_count = 1
    else:
        repeat_count = 0
    warm_seconds = min((time_call(call) for _ in range(repeat_count)), default=float("nan"))

    # This imports torch, which would count toward a subprocess's peak memory if imported earlier.
    from fmc_utils.utils.device import get_peak_memory_gb

    print(json.dumps([cold_seconds, warm_seconds, get_peak_memory_gb(children=is_command)]))


def run_cases(keywords: Sequence[str]) -> None:
    """Print a table of the cases whose names contain one of `keywords`, or of all if empty."""
    print(f"{'':38}{'cold (s)':>9}{'warm (s)':>10}{'peak (GB)':>11}")
    for name in CASES:
        if keywords and not any(keyword in name for keyword in keywords):
            continue
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, Path(__file__).resolve(), "--one", name]
            output = subprocess.check_output(command, cwd=directory)
        cold_seconds, warm_seconds, peak_gb = json.loads(output.splitlines()[-1])
        print(f"{name:38}{cold_seconds:9.2f}{warm_seconds:10.3f}{peak_gb:11.2f}", flush=True)
    # Printed last, since a subprocess's peak memory includes what this process has imported.
    print(f"{fmc.runtime()}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_case(sys.argv[2])
    else:
        run_cases(sys.argv[1:])
