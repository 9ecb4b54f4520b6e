"""Map a function over items, and cache each result with the dependencies that its call read."""

import io
import json
import os
import sys
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from fmc_utils.experiments import tracking
from fmc_utils.experiments.cache_key import Analysis, analyze_value, compute_cache_key
from fmc_utils.experiments.dependencies import (
    Dependency,
    Kind,
    States,
    Validator,
    decode_states,
    encode_states,
    observe_state,
    read_groups,
    write_group,
)
from fmc_utils.experiments.file_digests import get_file_type
from fmc_utils.experiments.hooks import suspend_events
from fmc_utils.experiments.libraries import get_version
from fmc_utils.utils.device import runtime
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.parallel import map_parallel
from fmc_utils.utils.validation import validate_integer

FORMAT_VERSION = 2
MAX_BATCH_SIZE = 65_536
# Their versions affect every result, even through values that were computed before the call.
CORE_LIBRARIES = ("numpy", "pillow", "scipy", "torch", "torchvision")

type Rows = Mapping[str, object] | Iterable[Mapping[str, object]]
type RowFunction[Item] = Callable[[Item], Rows] | Callable[[list[Item]], Iterable[Rows]]


def map_items[Item](
    function: RowFunction[Item],
    items: Sequence[Item],
    store: PathLike,
    *,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Call `function` on each item, and cache each result as soon as it is computed.

    A result is reused while these are unchanged: the item; the values and models that `function`
    refers to; and the code, files, directories, environment variables and libraries that the
    call used. In a batch, every item depends on all that the batch's call used.

    Args:
        function: Returns one row, as a mapping from column name to value, or several rows.
        items: The arguments of `function`, which must be picklable.
        store: The cache directory.
        batch_size: If given, `function` takes a list of up to this many uncached items, at most
            65,536, and returns each one's row or rows, in order. An item's result must not depend
            on the rest of its batch. The files that the next batch names are read ahead.

    Returns:
        The rows in the order of `items`, with each item's name in the column `item`.

    Raises:
        ValueError: If `items` is empty, `batch_size` is out of range, or `function` returns no row
            for an item.
        TypeError: If `function` or an item refers to a value that can't be pickled.
    """
    encode: Encoder = _encode_item_rows
    if batch_size is not None:
        validate_integer("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
        encode = _encode_batch_rows
    with suspend_events():
        paths = _fill_cache(function, encode, items, store, batch_size or 1)
        return pd.DataFrame(
            {"item": _get_item_name(item), **row}
            for item, path in zip(items, paths, strict=True)
            for row in json.loads(_read_entry(path).payload)
        )


def map_tensors[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], store: PathLike
) -> list[Result]:
    """Like `map_items`, for a function that returns tensors, in any dicts, lists or tuples.

    Args:
        function: Returns a value that `torch.load` accepts with `weights_only=True`.
        items: The arguments of `function`, which must be picklable.
        store: The cache directory.

    Returns:
        The result for each item, with its tensors on the CPU.

    Raises:
        ValueError: If `items` is empty.
        TypeError: If `function` or an item refers to a value that can't be pickled.
    """
    with suspend_events():
        paths = _fill_cache(function, _encode_tensors, items, store)
        return [
            torch.load(io.BytesIO(_read_entry(path).payload), "cpu", weights_only=True)
            for path in paths
        ]


def describe_environment() -> list[object]:
    """Return what affects every result: the versions, the device type and the precision."""
    settings = runtime()
    versions = [get_version(name) for name in CORE_LIBRARIES]
    return [
        FORMAT_VERSION,
        sys.version_info[:2],
        versions,
        settings.device.type,
        settings.precision,
    ]


def analyze_input(value: object) -> Analysis:
    """Analyze a function or an item, with the same digest inside and outside a cached call."""
    tracker = tracking.get_tracker()
    return analyze_value(value, tracker.tracked_functions if tracker else ())


# Calls a function on a batch of items, and returns each item's encoded result.
type Encoder = Callable[[Callable[[Any], Any], Sequence[Any]], list[bytes]]


@dataclass(frozen=True)
class _Entry:
    group_ids: list[str]
    states: States
    payload: bytes


@dataclass
class _EntryBuilder:
    """Computes cache entries, locally or in a Ray worker.

    An entry is a JSON line with the dependencies and a checksum, followed by the encoded result.
    """

    function: Callable[[Any], object]
    encode: Encoder
    cache_directory: Path
    function_key: str
    analysis: Analysis | None = None

    def __post_init__(self) -> None:
        self._tracker: tracking.Tracker | None = None
        self._path_states: States = {}
        self._path_group_id: str | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.function, self.encode, self.cache_directory, self.function_key)

    def __call__(self, items: Sequence[object]) -> list[bytes]:
        with suspend_events():
            tracker = self._tracker or self._start_tracking()
            name = getattr(self.function, "__qualname__", type(self.function).__qualname__)
            record = tracking.CallRecord(name, self.function_key)
            for item_analysis in map(analyze_input, items):
                tracker.add_analysis(item_analysis, watch_state=False)
                record.states |= self._observe_files(item_analysis)
            call = partial(self.encode, self.function, items)
            payloads = tracking.run_tracked(tracker, record, call)
            states = record.get_input_states(self.cache_directory)
            tracker.share_if_state_changed(states)
            shared_group_id = tracker.write_shared_group(self.cache_directory)
            group_ids = [shared_group_id, self._write_path_group(record)]
            header = {"groups": group_ids, "states": encode_states(states)}
            return [
                json.dumps(header | {"checksum": zlib.crc32(payload)}).encode() + b"\n" + payload
                for payload in payloads
            ]

    def close(self) -> None:
        if self._tracker is not None:
            self._release_tracker()

    def _start_tracking(self) -> tracking.Tracker:
        analysis = self.analysis or analyze_input(self.function)
        self._path_states = self._observe_files(analysis)
        self._tracker = tracking.acquire_tracker(self.cache_directory)
        # A Ray worker never calls close: it drops the builder when the next function arrives.
        self._release_tracker = weakref.finalize(self, tracking.release_tracker)
        self._tracker.add_analysis(analysis, watch_state=True)
        return self._tracker

    def _observe_files(self, analysis: Analysis) -> States:
        """Observe the files that a value names, which a child process could read untracked."""
        paths = [path for path in analysis.paths if get_file_type(path) == "file"]
        dependencies = [Dependency(Kind.CONTENT, path) for path in paths]
        return {key: observe_state(key, self.cache_directory) for key in dependencies}

    def _write_path_group(self, record: tracking.CallRecord) -> str:
        """Store the states of the files that the function names, except for its outputs."""
        if not self._path_states:
            return ""
        for path in map(Path, record.written_paths):
            for name in (path, path.relative_to(Path.cwd(), walk_up=True)):
                if self._path_states.pop(Dependency(Kind.CONTENT, str(name)), None):
                    self._path_group_id = None
        if self._path_group_id is None:
            self._path_group_id = write_group(self._path_states, "", self.cache_directory)
        return self._path_group_id


def _fill_cache(
    function: Callable[[Any], object],
    encode: Encoder,
    items: Sequence[object],
    store: PathLike,
    batch_size: int = 1,
) -> list[Path]:
    """Compute the entries that are missing or stale, and return the path of each item's entry."""
    if not len(items):
        raise ValueError("items must not be empty.")
    cache_directory = Path(store).absolute()
    analysis = analyze_input(function)
    function_key = compute_cache_key([analysis.digest, encode, describe_environment()])
    paths = [cache_directory / function_key / analyze_input(item).digest for item in items]
    validator = Validator(cache_directory)
    pending = {
        path: item
        for path, item in zip(paths, items, strict=True)
        if not _is_entry_current(path, validator)
    }
    builder = _EntryBuilder(function, encode, cache_directory, function_key, analysis)
    with closing(builder):
        _write_entries(builder, pending, len(paths), batch_size)
    _report_to_outer_call(paths, cache_directory)
    return paths


def _write_entries(
    builder: _EntryBuilder, pending: Mapping[Path, object], total: int, batch_size: int
) -> None:
    path_batches = batched(pending, batch_size, strict=False)
    item_batches = list(batched(pending.values(), batch_size, strict=False))
    tasks = _read_ahead(item_batches) if batch_size > 1 else item_batches
    progress = tqdm(
        desc=getattr(builder.function, "__name__", None),
        total=total,
        initial=total - len(pending),
        mininterval=1,
        disable=len(pending) < 2,
    )
    with progress, closing(map_parallel(builder, tasks)) as entry_batches:
        for paths, items in zip(path_batches, item_batches, strict=True):
            try:
                entries = next(entry_batches)
            except Exception as error:
                names = ", ".join(map(_get_item_name, items))
                error.add_note(f"The {'item' if len(items) == 1 else 'batch'} was {names}.")
                raise
            for path, entry in zip(paths, entries, strict=True):
                _write_entry(path, entry)
            progress.update(len(items))


def _read_ahead[Batch](batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yield each batch, after asking the kernel to start reading the files that the next names."""
    for index, batch in enumerate(batches):
        if sys.platform == "linux":
            for path in analyze_input(batches[index + 1 : index + 2]).paths:
                if get_file_type(path) == "file":
                    with suppress(OSError), Path(path).open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        yield batch


def _write_entry(path: Path, entry: bytes) -> None:
    """Write atomically, without the cost of fsync: the checksum detects a lost write."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_path.write_bytes(entry)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def _report_to_outer_call(paths: Sequence[Path], cache_directory: Path) -> None:
    """If a cached function made this call, add the entries' dependencies to its own."""
    tracker = tracking.get_tracker()
    if tracker is None or not tracker.is_recording():
        return
    group_ids = set()
    for path in paths:
        entry = _read_entry(path)
        group_ids.update(entry.group_ids)
        tracker.inherit_states(entry.states)
    tracker.inherit_states(read_groups(group_ids, cache_directory))


def _is_entry_current(path: Path, validator: Validator) -> bool:
    try:
        entry = _read_entry(path)
    except OSError, ValueError:
        return False
    are_groups_current = all(map(validator.is_group_current, entry.group_ids))
    return are_groups_current and validator.is_current(entry.states)


def _read_entry(path: Path) -> _Entry:
    with path.open("rb") as file:
        header = json.loads(file.readline())
        payload = file.read()
    if zlib.crc32(payload) != header["checksum"]:
        raise ValueError(f"The cache entry {path} is corrupt.")
    return _Entry(header["groups"], decode_states(header["states"]), payload)


def _encode_item_rows[Item](function: Callable[[Item], Rows], items: Sequence[Item]) -> list[bytes]:
    return [_encode_rows(function(item), item) for item in items]


def _encode_batch_rows[Item](
    function: Callable[[list[Item]], Iterable[Rows]], items: Sequence[Item]
) -> list[bytes]:
    output = function(list(items))
    results = [output] if isinstance(output, Mapping) else list(output)
    if len(results) != len(items):
        raise ValueError(
            f"function must return one result for each of its {len(items)} items, "
            f"got {len(results)}"
        )
    return list(map(_encode_rows, results, items, strict=True))


def _encode_rows(output: Rows, item: object) -> bytes:
    rows = [output] if isinstance(output, Mapping) else list(output)
    if not rows:
        raise ValueError(f"function returned no result for {_get_item_name(item)}.")
    return json.dumps(rows, default=lambda array: array.tolist()).encode()


def _encode_tensors[Item](function: Callable[[Item], object], items: Sequence[Item]) -> list[bytes]:
    (item,) = items
    stream = io.BytesIO()
    torch.save(function(item), stream)
    return [stream.getvalue()]


def _get_item_name(item: object) -> str:
    return getattr(item, "name", None) or str(item)
