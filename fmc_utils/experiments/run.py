"""One run of a notebook: its profile, its data, and where its results go."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fmc_utils.datasets.demo import list_labelled_photos
from fmc_utils.datasets.images import Photo, get_data_directory
from fmc_utils.datasets.sampling import sample
from fmc_utils.experiments.cache import RowFunction, map_items, map_tensors
from fmc_utils.experiments.paths import Profile, get_repository_root, validate_profile
from fmc_utils.experiments.scratch import get_scratch_directory
from fmc_utils.models.clip import Clip, load_clip, load_ovseg
from fmc_utils.utils.device import Precision
from fmc_utils.utils.files import PathLike, write_bytes
from fmc_utils.utils.tables import encode_csv, write_figure, write_table

CHECKSUM_LENGTH = 12  # hexadecimal digits


class Run:
    """A notebook's profile, data, result cache and outputs.

    Args:
        name: The prefix of the files that `save` writes.
        profile: "demo", "study" or "paper".
        data: The data directory; by default FMC_DATA. The demo profile ignores it.
        out: The output directory. Figures and tables go to `out`/`profile`, and cached results
            to `out`/.store.

    Attributes:
        name: The prefix of the output files.
        profile: The profile's name.
        data: The data directory, or None in the demo profile.
        out: The output directory.
        caption_warning: A prefix for captions, which in the demo profile says that the sample
            is too small. It is empty in the other profiles.

    Raises:
        ValueError: If `profile` is unknown.
        FileNotFoundError: If the profile needs data, and the data directory doesn't exist.
    """

    def __init__(
        self,
        name: str,
        profile: Profile = "demo",
        data: PathLike | None = None,
        out: PathLike = "runs",
    ) -> None:
        validate_profile(profile)
        self.name = name
        self.profile = profile
        self.out = Path(out)
        self.data = None if profile == "demo" else get_data_directory(data)
        self.caption_warning = (
            "Demo: too few photos to prove anything. " if profile == "demo" else ""
        )

    def select_by_profile[T](self, demo: T, study: T, paper: T) -> T:
        """Select a setting by this run's profile.

        Args:
            demo: The value for the demo profile.
            study: The value for the study profile.
            paper: The value for the paper profile.

        Returns:
            The argument that `profile` names.
        """
        return {"demo": demo, "study": study, "paper": paper}[self.profile]

    def has(self, folder: str) -> bool:
        """Test whether an optional data set is present.

        Args:
            folder: The data set's path, relative to the data directory.

        Returns:
            Whether that directory exists. Always False in the demo profile.
        """
        return self.data is not None and (self.data / folder).is_dir()

    def scratch(self, *inputs: object) -> Path:
        """Name a directory in the cache for intermediate files, without creating it.

        Args:
            *inputs: The values and functions that the files are derived from. The directory
                changes with them, and with the files and code that they refer to. Within `map`
                or `keep`, it also changes with all that the call used before it wrote there.

        Returns:
            A path in `out`/.store.

        Raises:
            TypeError: If `inputs` refer to a value that can't be pickled.
        """
        return get_scratch_directory([self.name, inputs], self._cache_directory)

    def sample_photos(self, n: int | None = None, seed: int = 0) -> list[Photo]:
        """Sample this profile's photos with ImageNet labels, without replacement.

        Args:
            n: The number of photos, or None for all.
            seed: The seed of the sample. A smaller sample is a subset of every larger one.

        Returns:
            The photos, in the data set's order.

        Raises:
            ValueError: If `n` is below 1, or exceeds the number of photos.
        """
        return sample(list_labelled_photos(self.data), n, seed)

    def load_clip(self, precision: Precision | None = None) -> tuple[Clip, str]:
        """Load this profile's CLIP: ViT-H-14 in the paper profile, and otherwise ViT-B/32.

        Args:
            precision: The inference precision, or None for that of `runtime()`.

        Returns:
            The model, and a sentence that names it in a caption.
        """
        if self.profile == "paper":
            return load_clip("ViT-H-14", "laion2b_s32b_b79k", precision), "CLIP ViT-H-14."
        return load_clip(precision=precision), "CLIP ViT-B/32, a stand-in for the paper's ViT-H-14."

    def load_clip_3d(self, precision: Precision | None = None) -> tuple[Clip, str]:
        """Load this profile's CLIP for objects without a background.

        The paper profile reads OVSeg from `data`/ovseg.pth. The others use ViT-B/32.

        Args:
            precision: The inference precision, or None for that of `runtime()`.

        Returns:
            The model, and a sentence that names it in a caption.
        """
        if self.data and self.profile == "paper":
            return load_ovseg(self.data / "ovseg.pth", precision), "OVSeg's CLIP ViT-L/14."
        return load_clip(precision=precision), "CLIP ViT-B/32, a stand-in for the paper's OVSeg."

    def map[Item](
        self, function: RowFunction[Item], items: Sequence[Item], *, batch_size: int | None = None
    ) -> pd.DataFrame:
        """Compute table rows for each item, and cache them in `out`/.store. See `map_items`.

        Args:
            function: Returns one row, as a mapping from column name to value, or several rows.
            items: The arguments of `function`, which must be picklable.
            batch_size: If given, `function` takes a list of up to this many uncached items, and
                returns each one's row or rows, in order.

        Returns:
            The rows in the order of `items`, with each item's name in the column `item`.

        Raises:
            ValueError: If `items` is empty, `batch_size` is out of range, or `function` returns no
                row for an item.
            TypeError: If `function` or an item refers to a value that can't be pickled.
        """
        return map_items(function, items, self._cache_directory, batch_size=batch_size)

    def keep[Item, Result](self, function: Callable[[Item], Result], item: Item) -> Result:
        """Compute tensors, such as trained weights, and cache them like the results of `map`.

        Args:
            function: Returns tensors, in any dicts, lists or tuples.
            item: The argument of `function`, which must be picklable.

        Returns:
            `function(item)`, with its tensors on the CPU.

        Raises:
            TypeError: If `function` or `item` refers to a value that can't be pickled.
        """
        return self.keep_each(function, [item])[0]

    def keep_each[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Like `keep`, for several items, which a Ray cluster computes in parallel.

        Args:
            function: Returns tensors, in any dicts, lists or tuples.
            items: The arguments of `function`, which must be picklable.

        Returns:
            The result for each item, with its tensors on the CPU.

        Raises:
            ValueError: If `items` is empty.
            TypeError: If `function` or an item refers to a value that can't be pickled.
        """
        return map_tensors(function, items, self._cache_directory)

    def save(
        self,
        part: str,
        table: pd.DataFrame | Mapping[str, ArrayLike],
        figure: Figure | None = None,
        checksum_table: pd.DataFrame | None = None,
    ) -> Figure | None:
        """Write a table and its figure to `out`/`profile`, and print the table's checksum.

        nbval can't compare images, so it detects a changed result through the checksum.

        Args:
            part: The suffix of the file names. The table is written to `name`_`part`.csv.
            table: A DataFrame, or a mapping from column name to values.
            figure: The plot of `table`. It is written to a .png file, and its label, which holds
                the caption, to a .txt file.
            checksum_table: The part of `table` to compute the checksum from, if other parts vary
                between CPUs. By default, the whole table.

        Returns:
            `figure`, so that a notebook cell that ends with this call displays it.
        """
        stem = self.out / self.profile / f"{self.name}_{part}"
        table = pd.DataFrame(table)
        write_table(Path(f"{stem}.csv"), table)
        if figure is not None:
            write_figure(Path(f"{stem}.png"), figure)
            write_bytes(f"{stem}.txt", f"{figure.get_label()}\n".encode())
        encoded_table = encode_csv(table if checksum_table is None else checksum_table)
        checksum = hashlib.sha256(encoded_table).hexdigest()[:CHECKSUM_LENGTH]
        checksum_label = "checksum" if checksum_table is None else "partial checksum"
        print(f"{stem.name}.csv: {len(table)} rows, {checksum_label} {checksum}")
        return figure

    @property
    def _cache_directory(self) -> Path:
        return self.out / ".store"


def committed(name: str) -> tuple[pd.DataFrame, str]:
    """Read a table of the study profile from the committed results in figures/study.

    Args:
        name: The file name without its extension, such as "02_c8_rotation_angle".

    Returns:
        The table, and its figure's caption, or "" if it has no figure.

    Raises:
        FileNotFoundError: If there is no such table.
    """
    stem = get_repository_root() / "figures" / "study" / name
    caption_path = Path(f"{stem}.txt")
    caption = caption_path.read_text(encoding="utf-8").strip() if caption_path.exists() else ""
    return pd.read_csv(f"{stem}.csv"), caption
