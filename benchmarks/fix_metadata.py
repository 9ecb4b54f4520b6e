"""Check with ExifTool that the default rotation of `fmc fix` changes nothing but the orientation.

Usage: python benchmarks/fix_metadata.py DIRECTORY...

Every JPEG, TIFF, HEIC and AVIF file is rotated by 90°, whatever a probe would predict. The exit
status is 1 if any pixel, or any tag that isn't an orientation or a byte offset, differs.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import fmc_utils as fmc
from fmc_utils.tools.fix.edit import NO_CAST, UnsupportedEditError
from fmc_utils.tools.fix.rewrite import rewrite_image

SUFFIXES = {".jpg", ".jpeg", ".mpo", ".tif", ".tiff", ".heic", ".heif", ".avif"}
EXIFTOOL = ["exiftool", "-json", "-all", "-a", "-u", "-b", "-n", "-G1:4", "--System:all"]
# MediaData is a HEIC's whole payload, which includes its EXIF block.
EXPECTED_CHANGES = re.compile(
    r"SourceFile|ExifTool:.*|.*:(Orientation|Rotation|ExifByteOrder|MediaData)"
    r"|.*:(MediaDataOffset|ThumbnailOffset|MPImageStart|MPImageLength)"
)


def read_tags(path: Path) -> dict[str, object]:
    """Return every tag that ExifTool finds, binary values included."""
    output = subprocess.run([*EXIFTOOL, path.absolute()], capture_output=True, check=False).stdout
    return json.loads(output)[0]


def find_differences(source: Path, output: Path) -> list[str]:
    """Return the names of the tags that differ unexpectedly, and "pixels" if those do."""
    before = read_tags(source)
    after = read_tags(output)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    differences = [name for name in changed if not EXPECTED_CHANGES.fullmatch(name)]
    if not torch.equal(fmc.load_image(output), fmc.load_image(source).rot90(1, (1, 2))):
        differences.append("pixels")
    return differences


def main() -> int:
    """Print each difference, the cost of each HEIC over 10 megapixels, and the totals."""
    paths = [path for root in sys.argv[1:] for path in sorted(Path(root).rglob("*"))]
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        for source in (path for path in paths if path.suffix.lower() in SUFFIXES):
            content = source.read_bytes()
            start = time.perf_counter()
            try:
                result = rewrite_image(content, 90, NO_CAST, bake=False)
            except UnsupportedEditError as error:
                print(f"{source.name}: skipped. {error}")
                outcomes["skipped"] += 1
                continue
            seconds = time.perf_counter() - start
            output = Path(directory, source.name)
            output.write_bytes(result.content)
            differences = find_differences(source, output)
            outcomes["different" if differences else "equal but for the orientation"] += 1
            if differences:
                print(f"{source.name}: {', '.join(differences)}")
            width, height = result.reorientation.transform.source_size
            if source.suffix.lower().startswith(".hei") and width * height > 10**7:
                growth = len(result.content) - len(content)
                print(f"{source.name}, {width} × {height}: {seconds:.3f} s, {growth:+} bytes")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()), fmc.runtime())
    return 1 if outcomes["different"] else 0


if __name__ == "__main__":
    sys.exit(main())
