"""Write a viewpoint benchmark in the manner of ImageNet-V+."""

from collections.abc import Mapping
from itertools import batched
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from fmc_utils.attacks.mixture import Mixture
from fmc_utils.datasets.objects import Asset
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.images.io import to_pil
from fmc_utils.rendering.camera import COORDINATES, Ranges
from fmc_utils.utils.device import runtime
from fmc_utils.utils.files import PathLike, write_atomically
from fmc_utils.utils.tables import write_table
from fmc_utils.utils.validation import validate_integer


def write_benchmark(
    attacks: Mapping[Asset, Mixture | Ranges], folder: PathLike, views: int = 100, seed: int = 0
) -> pd.DataFrame:
    """Render samples from each object's attack, as an ImageNet-style data set.

    Images are written to `folder`/WNID/OBJECT_NNN.png at 224 px, and listed in viewpoints.csv.

    Args:
        attacks: The distribution of viewpoints for each asset, whose label is an ImageNet-1k index.
        folder: The output directory. It must be new or empty, or hold only files of this same
            benchmark, which are then overwritten.
        views: The number of renders per asset.
        seed: The random seed. It is combined with each asset's name, so the order of `attacks` does
            not affect the viewpoints.

    Returns:
        The table in viewpoints.csv, with one row per image: `file` (relative to `folder`),
        `object`, `class_index`, and the six `COORDINATES`, with angles in degrees.

    Raises:
        ValueError: If `attacks` is empty, `views` is not a positive integer, a label is not an
            ImageNet class, or two assets map to the same file name.
        FileExistsError: If `folder` holds other files.
    """
    if not attacks:
        raise ValueError("attacks must not be empty")
    validate_integer("views", views)
    directory = Path(folder)
    asset_tables = _sample_asset_tables(attacks, views, seed)
    table = pd.concat(asset_tables.values(), ignore_index=True)
    _validate_output_paths(directory, table["file"])

    # The table is removed first and written last, so that its presence marks a complete data set.
    table_path = directory / "viewpoints.csv"
    table_path.unlink(missing_ok=True)
    for asset, rows in tqdm(asset_tables.items(), "objects", mininterval=1):
        renderable = asset.load()
        for indices in batched(rows.index, runtime().batch_size, strict=False):
            batch = rows.loc[list(indices)]
            images = renderable.render(batch[COORDINATES].to_numpy())
            for filename, image in zip(batch["file"], images, strict=True):
                with write_atomically(directory / filename) as temporary_path:
                    to_pil(image).save(temporary_path)
    write_table(table_path, table)
    return table


def _sample_asset_tables(
    attacks: Mapping[Asset, Mixture | Ranges], view_count: int, seed: int
) -> dict[Asset, pd.DataFrame]:
    """Return each asset's rows of viewpoints.csv."""
    from timm.data import ImageNetInfo

    wnids = ImageNetInfo().label_names()
    tables = {}
    for asset, attack in attacks.items():
        if asset.label >= len(wnids):
            raise ValueError(
                f"The label of {asset.name} must be an ImageNet class, from 0 to {len(wnids) - 1}, "
                f"got {asset.label}"
            )
        asset_seed = int(item_rng(asset.name, seed).integers(2**31))
        viewpoints = attack.sample(view_count, asset_seed)
        stem = asset.name.replace("/", "_").replace(".", "_")
        filenames = [f"{wnids[asset.label]}/{stem}_{index:03d}.png" for index in range(view_count)]
        metadata = {"file": filenames, "object": asset.name, "class_index": asset.label}
        coordinates = dict(zip(COORDINATES, viewpoints.T.numpy(), strict=True))
        tables[asset] = pd.DataFrame(metadata | coordinates)
    return tables


def _validate_output_paths(directory: Path, filenames: pd.Series) -> None:
    """Raise if `filenames` collide, ignoring case, or if `directory` holds unrelated files."""
    duplicates = filenames[filenames.str.casefold().duplicated()]
    if not duplicates.empty:
        raise ValueError(
            f"Assets of one class must have distinct file names, got {duplicates.iloc[0]} twice"
        )
    output_paths = {directory / name for name in [*filenames, "viewpoints.csv"]}
    for path in directory.rglob("[!.]*"):
        if path.is_file() and path not in output_paths:
            raise FileExistsError(
                f"folder must be empty or hold only this benchmark, got {directory}, which holds "
                f"other files, such as {path}"
            )
