"""Labelled 3D objects in a data directory."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import trimesh

from fmc_utils.datasets.images import get_data_directory, require_directory
from fmc_utils.rendering.field import Field
from fmc_utils.rendering.loading import load_object
from fmc_utils.rendering.mesh import Mesh
from fmc_utils.utils.file_tables import CLASS_INDEX, read_file_table
from fmc_utils.utils.files import PathLike


@dataclass(frozen=True)
class Asset:
    """A reference to a labelled 3D object.

    Attributes:
        name: An identifier that is the same on every machine.
        path: A file that `load_object` reads, or a function that builds the mesh. Y must be up.
        label: The class index.
    """

    name: str
    path: Path | Callable[[], trimesh.Trimesh]
    label: int

    def load(self) -> Mesh | Field:
        """Load the object.

        Returns:
            The mesh or field, normalized to the unit sphere as by `load_object`.

        Raises:
            FileNotFoundError: If the file, or one that it references, is missing.
            ValueError: If the file is unsupported or malformed.
        """
        return load_object(self.path() if callable(self.path) else self.path)


def labelled_objects(data: PathLike | None = None) -> list[Asset]:
    """List the objects in `data`/objects/objects.csv, whose columns are `file` and `class_index`.

    Args:
        data: The data directory. By default, the environment variable `FMC_DATA`.

    Returns:
        The objects, labelled with ImageNet class indices.

    Raises:
        FileNotFoundError: If the data directory, the table or a listed file is missing.
        ValueError: If the table is malformed.
    """
    path = get_data_directory(data) / "objects" / "objects.csv"
    table = read_file_table(path, ["class_index"], CLASS_INDEX)
    return [Asset(name, path.parent / name, int(label)) for name, (label,) in table.items()]


def lvis_objects(data: PathLike | None = None) -> tuple[list[Asset], list[str]]:
    """List the part of Objaverse-LVIS that is in `data`/objaverse.

    The layout is that of the `objaverse` package: `lvis-annotations.json.gz` and `glbs/`.

    Args:
        data: The data directory. By default, the environment variable `FMC_DATA`.

    Returns:
        The objects, and the sorted names of the classes that are present, which the labels index.

    Raises:
        FileNotFoundError: If the directory or the annotations are missing, or no object is present.
    """
    root = require_directory(get_data_directory(data) / "objaverse")
    annotations = gzip.decompress((root / "lvis-annotations.json.gz").read_bytes())
    uids_by_class = json.loads(annotations)
    paths = {path.stem: path for path in root.glob("glbs/*/*.glb")}
    class_names = sorted(name for name, uids in uids_by_class.items() if paths.keys() & set(uids))
    if not class_names:
        raise FileNotFoundError(f"{root / 'glbs'} contains no object of Objaverse-LVIS.")
    labels = {
        uid: label
        for label, name in enumerate(class_names)
        for uid in uids_by_class[name]
        if uid in paths
    }
    assets = [Asset(uid, paths[uid], label) for uid, label in labels.items()]
    return assets, [name.replace("_", " ") for name in class_names]
