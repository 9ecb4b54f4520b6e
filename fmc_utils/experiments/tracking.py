"""Attribute the interpreter's accesses to the cached calls that are running."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FrameType

from fmc_utils.experiments import hooks
from fmc_utils.experiments.cache_key import (
    Analysis,
    Memoized,
    Reference,
    find_references,
    is_memoized,
)
from fmc_utils.experiments.code_graph import CodeGraph, Variable, get_imported_digest
from fmc_utils.experiments.dependencies import Dependency, Kind, States, observe_state, write_group
from fmc_utils.experiments.libraries import Origin, get_module_index

MAX_COMPARED_ELEMENTS = 1000  # a larger container counts as modified only if its length changes
PATH_KINDS = {Kind.CONTENT, Kind.EXISTENCE, Kind.METADATA, Kind.LISTING}
VIRTUAL_DIRECTORIES = ("/proc/", "/sys/", "/dev/fd/")
# These modules access only source code, locks, fonts and compiled kernels.
IGNORED_MODULES = (
    "_frozen_importlib",
    "ctypes",
    "filelock",
    "importlib._",
    "importlib.metadata",
    "inspect",
    "linecache",
    "matplotlib.font_manager",
    "tempfile",
    "torch._dynamo",
    "torch._inductor",
    "triton",
    "warp",
    "zipimport",
)
# Through these modules, the caller reads an environment variable itself.
ENVIRONMENT_MODULES = {"os", "collections", "_collections_abc", "posixpath", "ntpath", "pathlib"}
ENVIRONMENT_MODULES |= {"string", "importlib"}
# The cache key covers the device and the precision. The others only affect scheduling.
RUNTIME_VARIABLES = {"FMC_DEVICE", "FMC_PRECISION", "FMC_BATCH_SIZE", "FMC_RAY"}


class CallRecord:
    """The dependencies of one call.

    Attributes:
        function_name: The qualified name of the function.
        function_key: The digest of the function.
        states: Each dependency, with its state at the first access.
        write_callbacks: Called with the absolute path of each write, before it happens.
        written_paths: The absolute paths that the call has modified.
        replaced_paths: Those that it has created, truncated or removed.
        opened_paths: The absolute paths that it has opened for reading, before replacing them.
        other_threads: The threads that predate the call. Their writes aren't its outputs.
    """

    def __init__(self, function_name: str, function_key: str) -> None:
        self.function_name = function_name
        self.function_key = function_key
        self.states: States = {}
        self.write_callbacks: list[Callable[[str], None]] = []
        self.written_paths: set[str] = set()
        self.replaced_paths: set[str] = set()
        self.opened_paths: set[str] = set()
        self.other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def is_output(self, absolute_path: str) -> bool:
        """Return whether the call created `absolute_path`, or a directory above it."""
        if not self.replaced_paths:
            return False
        candidates = (absolute_path, *map(str, Path(absolute_path).parents))
        return not self.replaced_paths.isdisjoint(candidates)

    def get_input_states(self, cache_directory: Path) -> States:
        """Return `states`, corrected for the call's own writes."""
        states = self.states.copy()
        if not self.written_paths:
            return states
        written_directories = {str(Path(path).parent) for path in self.written_paths.copy()}
        for dependency in [key for key in states if key.kind in PATH_KINDS]:
            path = _make_absolute(dependency.name)
            if dependency.kind is Kind.LISTING and path in written_directories:
                states[dependency] = observe_state(dependency, cache_directory)
            elif path in self.written_paths:
                del states[dependency]
                if path in self.opened_paths and Path(path).is_file():
                    states[dependency] = observe_state(dependency, cache_directory)
        return states


class _ThreadState(threading.local):
    record: CallRecord | None = None


class Tracker:
    """The listener that all running cached functions in this process share.

    Code, and reads whose results outlive a call, go to `shared_states`, on which every call that
    finishes later depends. Other reads go to the record of the call.
    """

    def __init__(self, cache_directory: Path) -> None:
        self.module_index = get_module_index()
        self.shared_states: States = {}
        self.tracked_functions: set[Memoized] = set()
        self._cache_directory = cache_directory
        self._process_id = os.getpid()
        self._working_directory = Path.cwd()
        self._preloaded_modules = set(sys.modules)
        self._code_graph = CodeGraph(self.module_index)
        self._lock = threading.RLock()
        self._records: list[CallRecord] = []
        self._hashed_code: set[CodeType] = set()
        self._memoized_code: set[CodeType] = set()
        self._written_variables: set[str] = set()
        self._snapshots: dict[int, tuple[object, int]] = {}
        self._groups: dict[Path, tuple[int, str]] = {}

    def add_analysis(self, analysis: Analysis, watch_state: bool) -> None:
        """Register what a function or an item refers to.

        Args:
            analysis: The analysis of the function or the item.
            watch_state: Whether later calls can see this value's mutable objects.
        """
        with self._lock:
            self._hashed_code |= analysis.code_objects
            for function in analysis.memoized_functions:
                self.on_memoized_call(function)
            for value in analysis.mutable_objects.values() if watch_state else ():
                self._watch(value)
            self._add_references(analysis.references)

    @contextmanager
    def record_call(self, record: CallRecord) -> Iterator[None]:
        """Add the accesses within the block to `record`."""
        outer_record = _thread_state.record
        _thread_state.record = record
        self._records.append(record)
        try:
            with hooks.suspend_events(False):
                yield
        finally:
            self._records.remove(record)
            _thread_state.record = outer_record
            if outer_record is not None:
                outer_record.written_paths |= record.written_paths
                outer_record.replaced_paths |= record.replaced_paths

    def share_if_state_changed(self, states: States) -> None:
        """Share a finished call's `states` if it could have kept what it read in a variable."""
        with self._lock:
            if states.keys() <= self.shared_states.keys():
                return
            snapshots = {
                key: (value, _take_snapshot(value)) for key, (value, _) in self._snapshots.items()
            }
            if any(snapshots[key][1] != entry[1] for key, entry in self._snapshots.items()):
                for dependency, state in states.items():
                    self.shared_states.setdefault(dependency, state)
            self._snapshots = snapshots

    def write_shared_group(self, cache_directory: Path) -> str:
        """Store `shared_states` in `cache_directory`, and return the ID of the group."""
        with self._lock:
            count, group_id = self._groups.get(cache_directory, (0, ""))
            if count < len(self.shared_states):
                added = dict(islice(self.shared_states.items(), count, None))
                group_id = write_group(added, group_id, cache_directory)
                self._groups[cache_directory] = (count + len(added), group_id)
            return group_id

    def inherit_states(self, states: States) -> None:
        """Make the running call depend on `states`, which belong to a result that it uses."""
        for record in self._get_records():
            for dependency, state in states.items():
                is_path = dependency.kind in PATH_KINDS
                if not is_path or not record.is_output(_make_absolute(dependency.name)):
                    record.states.setdefault(dependency, state)

    def is_recording(self) -> bool:
        """Return whether a cached call is running in this process."""
        return bool(self._records) and os.getpid() == self._process_id

    def on_read(self, kind: Kind, path: str, frame: FrameType, is_certain: bool) -> None:
        """Record `path` as a dependency of the running calls, unless it is their output."""
        absolute_path = _make_absolute(path)
        if absolute_path.startswith(VIRTUAL_DIRECTORIES):
            return
        callers = self._get_callers(frame)
        if "pkgutil" not in callers and any(name.startswith(IGNORED_MODULES) for name in callers):
            return
        if kind is Kind.METADATA and self.module_index.get_origin(callers[-1]) is Origin.LIBRARY:
            kind = Kind.EXISTENCE
        is_relocatable = Path.cwd() == self._working_directory
        dependency = Dependency(kind, path if is_relocatable else absolute_path)
        records = [record for record in self._get_records() if not record.is_output(absolute_path)]
        if self._add_read(dependency, frame, records) and kind is Kind.CONTENT and is_certain:
            for record in records:
                record.opened_paths.add(absolute_path)

    def on_write(self, path: str, is_replaced: bool) -> None:
        """Record `path` as an output of the running calls, and run their write callbacks."""
        absolute_path = _make_absolute(path)
        for record in self._get_records():
            if threading.current_thread() in record.other_threads:
                continue
            record.written_paths.add(absolute_path)
            if is_replaced:
                record.replaced_paths.add(absolute_path)
            for callback in record.write_callbacks:
                callback(absolute_path)

    def on_variable_read(self, name: str | None, frame: FrameType) -> None:
        """Record an environment variable that helper code or this package reads."""
        *intermediaries, reader = self._get_callers(frame)
        origin = self.module_index.get_origin(reader)
        if origin not in (Origin.HELPER, Origin.PACKAGE) or name in self._written_variables:
            return
        if any(module.partition(".")[0] not in ENVIRONMENT_MODULES for module in intermediaries):
            return
        if origin is Origin.PACKAGE and name in RUNTIME_VARIABLES:
            return
        if name is None:
            self._add_read(Dependency(Kind.ENVIRONMENT, ""), frame, self._get_records())
        elif not self._is_environment_copy(frame):
            self._add_read(Dependency(Kind.VARIABLE, name), frame, self._get_records())

    def on_variable_write(self, name: str) -> None:
        """Ignore later reads of `name`, and share any earlier read with all items."""
        self._written_variables.add(name)
        dependency = Dependency(Kind.VARIABLE, name)
        with self._lock:
            for record in self._get_records():
                if dependency in record.states:  # as in os.environ.setdefault
                    self.shared_states.setdefault(dependency, record.states[dependency])

    def on_code(self, frame: FrameType) -> None:
        """Record the definition or the library that `frame` executes."""
        code = frame.f_code
        module_name = hooks.get_module_name(frame)
        file_name = frame.f_globals.get("__file__")
        if self.module_index.get_origin(module_name) is Origin.LIBRARY:
            self._add_references([Reference(module_name.partition(".")[0])])
        elif code in self._hashed_code:
            return
        elif module_name == "__main__" or not isinstance(file_name, str):
            self._add_references(find_references(code, frame.f_globals))
        else:
            self._add_references([Reference(module_name, code.co_qualname, file_name=file_name)])

    def on_import(self, module_name: str, frame: FrameType) -> None:
        """Record a module that helper code or this package imports dynamically."""
        importer = self._get_callers(frame)[-1]
        if self.module_index.get_origin(importer) in (Origin.HELPER, Origin.PACKAGE):
            self._add_references([Reference(module_name, "*")])

    def on_memoized_call(self, function: Memoized) -> None:
        """Track a memoized function, or depend on the entries that it already holds."""
        module_name = str(function.__module__)
        origin = self.module_index.get_origin(module_name)
        code = getattr(function.__wrapped__, "__code__", None)
        if origin not in (Origin.HELPER, Origin.PACKAGE):
            return
        with self._lock:
            if code is not None:
                self._memoized_code.add(code)
            if origin is Origin.PACKAGE or function in self.tracked_functions:
                return
            if not function.cache_info().currsize:
                self.tracked_functions.add(function)
            elif code is not None and code not in self._hashed_code:
                self._add_shared(Dependency(Kind.GLOBAL, module_name, code.co_qualname))
                self._add_references([Reference(module_name, code.co_qualname)])

    def _get_records(self) -> list[CallRecord]:
        """Return this thread's call. Any other thread may work for any of the running calls."""
        record = _thread_state.record
        return [record] if record is not None else self._records.copy()

    def _get_callers(self, frame: FrameType) -> list[str]:
        """Return the modules on the stack, up to the first outside the standard library."""
        callers = []
        for caller in _walk_stack(frame):
            callers.append(hooks.get_module_name(caller))
            if self.module_index.get_origin(callers[-1]) is not Origin.STANDARD_LIBRARY:
                break
        return callers

    def _is_environment_copy(self, frame: FrameType) -> bool:
        """Return whether the read of a per-process variable is part of a copy of all variables."""
        name = str(frame.f_locals["key"])
        dependency = Dependency(Kind.ENVIRONMENT, "")
        if not any(dependency in record.states for record in self._get_records()):
            return False
        return all(name not in caller.f_code.co_consts for caller in _walk_stack(frame))

    def _add_read(
        self, dependency: Dependency, frame: FrameType, records: list[CallRecord]
    ) -> bool:
        """Add `dependency` to `records`. Return False if a library's import made the access."""
        is_shared = False
        for caller in _walk_stack(frame):
            if caller.f_code is run_tracked.__code__:
                break
            module_name = hooks.get_module_name(caller)
            if caller.f_code.co_name == "<module>" and module_name != "__main__":
                if self.module_index.get_origin(module_name) is not Origin.HELPER:
                    return False
                is_shared = True
            is_shared = is_shared or caller.f_code in self._memoized_code
        if is_shared and records:
            self._add_shared(dependency)
        for record in records:
            if dependency not in record.states:
                record.states[dependency] = observe_state(dependency, self._cache_directory)
        return True

    def _add_references(self, references: Iterable[Reference]) -> None:
        with self._lock:
            for result in self._code_graph.visit(references):
                if isinstance(result, Variable):
                    self._add_variable(result)
                else:
                    self._add_shared(result)

    def _add_variable(self, variable: Variable) -> None:
        module = sys.modules.get(variable.module_name)
        if module is None or variable.name.startswith("__"):
            return
        value = vars(module).get(variable.name)
        self._watch(vars(module))
        self._watch(value)
        if variable.module_name in self._preloaded_modules and not is_memoized(value):
            self._add_shared(Dependency(Kind.GLOBAL, variable.module_name, variable.name))

    def _add_shared(self, dependency: Dependency) -> None:
        with self._lock:
            if dependency not in self.shared_states:
                state = observe_state(dependency, self._cache_directory)
                if dependency.kind is Kind.MODULE:
                    state = get_imported_digest(dependency, state)
                self.shared_states[dependency] = state

    def _watch(self, value: object) -> None:
        if isinstance(value, Mapping | list | set | CellType) and id(value) not in self._snapshots:
            self._snapshots[id(value)] = (value, _take_snapshot(value))


_thread_state = _ThreadState()
_lock = threading.RLock()
_tracker: Tracker | None = None
_user_count = 0


def acquire_tracker(cache_directory: Path) -> Tracker:
    """Return this process's tracker, and start it if necessary. Pair with `release_tracker`."""
    global _tracker, _user_count
    with _lock:
        if _tracker is None:
            tracker = Tracker(cache_directory)
            hooks.start_monitoring(tracker)
            _tracker = tracker
        _user_count += 1
        return _tracker


def release_tracker() -> None:
    """Stop the tracker after its last user, and empty the memoized functions that it filled."""
    global _tracker, _user_count
    with _lock:
        _user_count -= 1
        if _tracker is not None and not _user_count:
            hooks.stop_monitoring()
            for function in _tracker.tracked_functions:
                function.cache_clear()
            _tracker = None


def get_tracker() -> Tracker | None:
    """Return the tracker, if a cached function is running in this process."""
    return _tracker


def get_call_record() -> CallRecord | None:
    """Return the record of the cached call that this thread is running, if any."""
    return _thread_state.record


def run_tracked[T](tracker: Tracker, record: CallRecord, function: Callable[[], T]) -> T:
    """Call `function`, and add its accesses to `record`. Stack inspection ends at this frame."""
    with tracker.record_call(record):
        return function()


def _make_absolute(path: str) -> str:
    return os.path.normpath(Path(path).absolute())


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _take_snapshot(value: object) -> int:
    """Return a number that changes when an element of `value` is added, removed or replaced."""
    if isinstance(value, CellType):
        try:
            return id(value.cell_contents)
        except ValueError:
            return 0
    assert isinstance(value, Sized) and isinstance(value, Iterable)
    if len(value) > MAX_COMPARED_ELEMENTS:
        return len(value)
    if isinstance(value, Mapping):
        value = [element for key, element in list(value.items()) if key != "__warningregistry__"]
    return hash(tuple(map(id, value)))
