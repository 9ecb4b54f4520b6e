"""Directories for intermediate files, such as checkpoints, that are keyed like cached results."""

import json
import os
from itertools import count
from pathlib import Path

from fmc_utils.experiments import tracking
from fmc_utils.experiments.cache import analyze_input, describe_environment
from fmc_utils.experiments.cache_key import Analysis, compute_cache_key
from fmc_utils.experiments.code_graph import CodeGraph
from fmc_utils.experiments.dependencies import (
    Dependency,
    Kind,
    States,
    Validator,
    decode_states,
    encode_states,
    observe_state,
)
from fmc_utils.experiments.hooks import suspend_events
from fmc_utils.experiments.libraries import get_module_index
from fmc_utils.experiments.sources import CLASS_BODY
from fmc_utils.utils.files import write_bytes


def get_scratch_directory(inputs: object, cache_directory: Path) -> Path:
    """Return the directory for files that are derived from `inputs`, without creating it.

    The directory changes with `inputs`, and with the files and code that they refer to. Within a
    cached call, it also changes with all that the call had used when it last wrote there.

    Args:
        inputs: Any picklable values or functions.
        cache_directory: The root of the cache, which contains the directory.
    """
    with suspend_events():
        root = cache_directory.absolute()
        analysis = analyze_input(inputs)
        input_states = _observe_inputs(analysis, root)
        states = sorted((*dependency[:2], state) for dependency, state in input_states.items())
        key = compute_cache_key([analysis.digest, json.dumps(states), describe_environment()])
        record = tracking.get_call_record()
        validator = Validator(root)
        manifests = (_Manifest(root, f"{key}-{index}") for index in count())
        manifest = next(entry for entry in manifests if entry.is_current(validator, record))
        tracker = tracking.get_tracker()
        if tracker is not None and record is not None:
            tracker.inherit_states(input_states | manifest.states)
            manifest.attach(tracker, record)
        return cache_directory / manifest.directory.name


def _observe_inputs(analysis: Analysis, cache_directory: Path) -> States:
    references = [
        reference._replace(name=reference.name.removesuffix(f".{CLASS_BODY}"))
        for reference in analysis.references
    ]
    results = CodeGraph(get_module_index()).visit(references)
    dependencies = [result for result in results if isinstance(result, Dependency)]
    for path in map(Path, analysis.paths):
        dependencies.append(Dependency(Kind.CONTENT, str(path)))
        if path.is_dir() and not cache_directory.is_relative_to(path.absolute()):
            dependencies += [Dependency(Kind.CONTENT, str(child)) for child in path.rglob("*")]
    return {dependency: observe_state(dependency, cache_directory) for dependency in dependencies}


class _Manifest:
    """The dependencies of the calls that wrote to a scratch directory, in a file beside it."""

    def __init__(self, cache_directory: Path, name: str) -> None:
        self.directory = cache_directory / name
        self.states: States = {}
        self._function_keys: dict[str, str] = {}
        self._path = self.directory.with_suffix(".json")
        if self._path.exists():
            content = json.loads(self._path.read_bytes())
            self.states = decode_states(content["states"])
            self._function_keys = content["functions"]

    def is_current(self, validator: Validator, record: tracking.CallRecord | None) -> bool:
        if record is not None:
            stored_key = self._function_keys.get(record.function_name, record.function_key)
            if stored_key != record.function_key:
                return False
        return validator.is_current(self.states)

    def attach(self, tracker: tracking.Tracker, record: tracking.CallRecord) -> None:
        """Update the manifest before each write to the directory, so that it survives a kill."""
        prefix = os.path.normpath(self.directory)
        saved_count = -1

        def save_before_write(path: str) -> None:
            nonlocal saved_count
            dependency_count = len(record.states) + len(tracker.shared_states)
            if path.startswith(prefix) and dependency_count != saved_count:
                saved_count = dependency_count
                self._save(tracker, record)

        record.write_callbacks.append(save_before_write)

    def _save(self, tracker: tracking.Tracker, record: tracking.CallRecord) -> None:
        states = tracker.shared_states | record.get_input_states(self.directory.parent)
        self.states = {
            dependency: state
            for dependency, state in states.items()
            if self.directory.name not in dependency.name
        }
        self._function_keys[record.function_name] = record.function_key
        content = {"functions": self._function_keys, "states": encode_states(self.states)}
        write_bytes(self._path, json.dumps(content).encode())
