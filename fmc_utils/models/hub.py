"""Model files from the Hugging Face hub: pinned, read from the cache first, and retried.

All requests for models go through this module. The model libraries get only local paths, because
they send requests even for cached files when they get a repository's name.
"""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Self

import huggingface_hub
from huggingface_hub import errors

# The default models. The probes' weights are valid only for these DINOv2 revisions.
PINNED_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "google/ddpm-cifar10-32": "267b167dc01f0e4e61923ea244e8b988f84deb80",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_base_patch32_clip_224.openai": "a6f597a30f7b82c51704746581f9a4e41421e878",
}
RETRY_DELAYS = (1.0, 3.0)  # seconds before each further attempt
RETRY_DEADLINE = 15.0  # seconds; an attempt this long includes the hub client's own retries
PERMANENT_ERRORS = (
    errors.HFValidationError,
    errors.OfflineModeIsEnabled,
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
)
TOKENIZER_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)


class MissingFileError(FileNotFoundError):
    """A repository has none of the requested files."""


@dataclass
class Repository:
    """A model's files, in a local directory or on the hub.

    Attributes:
        name: The path of a directory, or `owner/name` on the hub.
        revision: A branch, tag or commit hash. The first file that is found replaces it by its
            commit hash, so that all files come from one snapshot.
        is_local: Whether `name` is a directory.
    """

    name: str
    revision: str | None = None
    is_local: bool = False

    @classmethod
    def on_hub(cls, name: str, revision: str | None = None) -> Self:
        """Return the hub's repository at `revision`, or else at its pinned revision if any."""
        return cls(name, revision or PINNED_REVISIONS.get(name))

    @classmethod
    def from_name(cls, name: str | Path) -> Self:
        """Return the directory `name` if it exists, and otherwise the hub's repository."""
        if Path(name).is_dir():
            return cls(str(name), is_local=True)
        return cls.on_hub(str(name))

    def fetch_file(self, *filenames: str) -> Path:
        """Return the local path of one of `filenames`. If one is cached, send no request.

        Args:
            filenames: Alternative paths in the repository, in order of preference.

        Raises:
            MissingFileError: If the repository has none of them.
        """
        path = self.find_cached_file(*filenames)
        if path is not None:
            return path
        for filename in filenames:
            if self.is_local or self._is_known_missing(filename):
                continue
            with suppress(MissingFileError):
                path = _download_with_retries(self.name, filename, self.revision)
                self._record_commit(path, filename)
                return path
        raise MissingFileError(f"{self.name} has no file {' or '.join(filenames)}")

    def find_cached_file(self, *filenames: str) -> Path | None:
        """Return the path of the first of `filenames` that is on disk, or None."""
        for filename in filenames:
            if self.is_local:
                if Path(self.name, filename).is_file():
                    return Path(self.name, filename)
                continue
            cached = self._query_cache(filename)
            if isinstance(cached, str):
                self._record_commit(Path(cached), filename)
                return Path(cached)
        return None

    def fetch_weights(self, filenames: Sequence[str], subfolder: str = "") -> Path:
        """Fetch one of the checkpoints `filenames`, or its index and shards.

        Returns:
            The local path of the checkpoint or of its index.
        """
        directory = PurePosixPath(subfolder)
        suffixes = ("", ".index.json")
        candidates = [str(directory / (name + suffix)) for name in filenames for suffix in suffixes]
        path = self.fetch_file(*candidates)
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                self.fetch_file(str(directory / shard))
        return path

    def fetch_tokenizer(self, subfolder: str = "") -> Path:
        """Fetch the files of a transformers tokenizer, and return their directory."""
        directory = PurePosixPath(subfolder)
        vocabularies = [str(directory / name) for name in VOCABULARIES]
        # The vocabulary is fetched last, so a cached one implies a complete download.
        if self.find_cached_file(*vocabularies) is None:
            for name in TOKENIZER_SETTINGS:
                with suppress(MissingFileError):
                    self.fetch_file(str(directory / name))
        path = self.fetch_file(*vocabularies)
        if path.name == "vocab.json":  # other clients download its merges after it
            with suppress(MissingFileError):
                self.fetch_file(str(directory / "merges.txt"))
        return path.parent

    def _query_cache(self, filename: str) -> object:
        """Return a path as a string, None if not cached, or a marker of a remembered 404."""
        return huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self.revision)

    def _is_known_missing(self, filename: str) -> bool:
        return self._query_cache(filename) is huggingface_hub._CACHED_NO_EXIST

    def _record_commit(self, path: Path, filename: str) -> None:
        self.revision = path.parents[filename.count("/")].name  # snapshots/<commit>/<filename>


def list_checkpoint_names(filename: str) -> list[str]:
    """Return the names that a timm or open_clip checkpoint may have, safetensors first."""
    path = PurePosixPath(filename)
    if path.suffix not in (".bin", ".pth"):
        return [filename]
    safetensors_name = str(path.with_suffix(".safetensors"))
    names = [safetensors_name.replace("pytorch_model", "model"), safetensors_name, filename]
    return list(dict.fromkeys(names))


def _download_with_retries(name: str, filename: str, revision: str | None) -> Path:
    """The hub's client retries only some failures: not a proxy's error, for example."""
    delays = list(RETRY_DELAYS)
    while True:
        start_time = time.monotonic()
        try:
            return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))
        except Exception as error:
            causes = (error, error.__cause__)
            is_permanent = any(isinstance(cause, PERMANENT_ERRORS) for cause in causes)
            if not is_permanent and any(map(_is_not_found, causes)):
                raise MissingFileError(filename) from error
            is_unreachable = (
                isinstance(error, errors.LocalEntryNotFoundError)
                and time.monotonic() - start_time > RETRY_DEADLINE
            )
            if is_permanent or is_unreachable or not delays:
                raise
        time.sleep(delays.pop(0))


def _is_not_found(error: BaseException | None) -> bool:
    """A mirror's 404 may lack the header that makes it a `RemoteEntryNotFoundError`."""
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code == HTTPStatus.NOT_FOUND
