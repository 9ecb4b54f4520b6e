"""Report the files, environment variables and code that the interpreter accesses.

An audit hook sees opened files and listed directories. `sys.monitoring` sees the rest: executed
code, `os.stat`, `os.environ`, and paths that are passed to native code. No function is replaced.
"""

import builtins
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Protocol

from fmc_utils.experiments.cache_key import Memoized, is_memoized
from fmc_utils.experiments.dependencies import Kind
from fmc_utils.experiments.file_digests import get_file_type
from fmc_utils.experiments.libraries import ModuleIndex, Origin

MAX_PATH_LENGTH = 4096
TOOL_IDS = (4, 3, 5, 2, 1, 0)  # 3 and 4 are reserved for no other kind of tool
STAT_FUNCTIONS = (os.stat, os.lstat, os.access, os.DirEntry.stat)
METADATA_FUNCTIONS = {"stat", "getsize", "getmtime", "getctime"}
AUDIT_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename"}
AUDIT_EVENTS |= {"os.rmdir", "sqlite3.connect", "subprocess.Popen"}
WRITER_NAME = re.compile(r"(?!.*(load|read))(.*_|im)?(save|write|writer|dump)(_.*)?|.*Writer")
ENVIRON_TYPE = type(os.environ)
GET_VARIABLE = ENVIRON_TYPE.__getitem__.__code__
SET_VARIABLE = ENVIRON_TYPE.__setitem__.__code__
LIST_VARIABLES = ENVIRON_TYPE.__iter__.__code__
IMPORT_FUNCTIONS = (importlib.import_module.__code__, importlib.util.find_spec.__code__)

_listener: Listener | None = None
_tool_id = 0


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()


class Listener(Protocol):
    """Receives events. Each `frame` is the innermost Python frame of the access."""

    module_index: ModuleIndex

    def is_recording(self) -> bool:
        """Return whether events should be reported."""

    def on_read(self, kind: Kind, path: str, frame: FrameType, is_certain: bool) -> None:
        """Handle a read of `path`. If not `is_certain`, the operation may not have read it."""

    def on_write(self, path: str, is_replaced: bool) -> None:
        """Handle a write to `path`. If `is_replaced`, its earlier content is discarded."""

    def on_variable_read(self, name: str | None, frame: FrameType) -> None:
        """Handle a read of the environment variable `name`, or of all if it is None."""

    def on_variable_write(self, name: str) -> None:
        """Handle a change to the environment variable `name`."""

    def on_code(self, frame: FrameType) -> None:
        """Handle the execution of the code in `frame`."""

    def on_import(self, module_name: str, frame: FrameType) -> None:
        """Handle a dynamic import of the absolute `module_name`."""

    def on_memoized_call(self, function: Memoized) -> None:
        """Handle a call of `function`, which may return a result without running."""


def start_monitoring(listener: Listener) -> None:
    """Send all threads' events to `listener`, until `stop_monitoring`.

    Raises:
        RuntimeError: If other tools use every `sys.monitoring` tool ID.
    """
    global _listener, _tool_id
    monitoring = sys.monitoring
    free_ids = [tool_id for tool_id in TOOL_IDS if monitoring.get_tool(tool_id) is None]
    if not free_ids:
        raise RuntimeError("The result cache needs a sys.monitoring tool ID, but all are in use.")
    _install_audit_hook()
    _tool_id = free_ids[0]
    _listener = listener
    monitoring.use_tool_id(_tool_id, __name__)
    monitoring.register_callback(_tool_id, monitoring.events.PY_START, _handle_start)
    monitoring.register_callback(_tool_id, monitoring.events.CALL, _handle_call)
    monitoring.restart_events()
    monitoring.set_events(_tool_id, monitoring.events.PY_START | monitoring.events.CALL)


def stop_monitoring() -> None:
    """Release the tool ID. Python can't remove an audit hook, so that one becomes inert."""
    global _listener
    _listener = None
    sys.monitoring.set_events(_tool_id, 0)
    sys.monitoring.free_tool_id(_tool_id)


@contextmanager
def suspend_events(is_suspended: bool = True) -> Iterator[None]:
    """Suspend this thread's events within the block, or resume them if not `is_suspended`."""
    previous = _thread_state.is_suspended
    _thread_state.is_suspended = is_suspended
    try:
        yield
    finally:
        _thread_state.is_suspended = previous


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit)


def _handle_audit(event: str, arguments: tuple[object, ...]) -> None:
    listener = _listener
    if listener is None or event not in AUDIT_EVENTS or _thread_state.is_suspended:
        return
    _thread_state.is_suspended = True
    try:
        frame = sys._getframe().f_back
        if frame is not None and listener.is_recording():
            _report_audit(listener, event, arguments, frame)
    finally:
        _thread_state.is_suspended = False


def _report_audit(
    listener: Listener, event: str, arguments: tuple[object, ...], frame: FrameType
) -> None:
    path = _decode_path("." if arguments[0] is None else arguments[0])
    if path is None:
        return
    match event, arguments:
        case "os.mkdir" | "os.remove" | "os.rmdir" | "os.rename", (*_, dir_fd) if dir_fd != -1:
            pass  # the path is relative to a descriptor, as in shutil.rmtree
        case "open", (_, _, int(flags)):
            is_replaced = bool(flags & (os.O_TRUNC | os.O_EXCL))
            if not is_replaced and not flags & os.O_WRONLY:
                listener.on_read(Kind.CONTENT, path, frame, True)
            if flags & (os.O_WRONLY | os.O_RDWR) and get_file_type(path) != "directory":
                listener.on_write(path, is_replaced)
        case "os.listdir" | "os.scandir", _:
            listener.on_read(Kind.LISTING, path, frame, True)
        case "sqlite3.connect", _:
            listener.on_read(Kind.CONTENT, path, frame, True)
        case "os.mkdir", _ if get_file_type(path) == "missing":
            listener.on_write(path, True)
        case "os.remove" | "os.rmdir", _:
            listener.on_write(path, True)
        case "os.rename", (_, destination, *_):
            listener.on_read(Kind.CONTENT, path, frame, False)
            listener.on_write(path, True)
            listener.on_write(_decode_path(destination) or path, True)
        case "subprocess.Popen", (_, list(command), str() | PurePath() | None as directory, _):
            for argument in filter(None, map(_decode_path, command[1:])):
                argument_path = str(PurePath(directory or "", argument))
                if get_file_type(argument_path) == "file":
                    listener.on_read(Kind.CONTENT, argument_path, frame, False)


def _handle_start(code: CodeType, offset: int) -> object:
    listener = _listener
    is_accessor = code is GET_VARIABLE or code is SET_VARIABLE or code is LIST_VARIABLES
    is_import = code is IMPORT_FUNCTIONS[0] or code is IMPORT_FUNCTIONS[1]
    frame = sys._getframe(1)
    if listener is None:
        return None
    if not is_accessor and not is_import:
        origin = listener.module_index.get_origin(get_module_name(frame))
        if origin is Origin.STANDARD_LIBRARY or frame.f_globals is globals():
            return sys.monitoring.DISABLE
    if _thread_state.is_suspended or not listener.is_recording():
        return None
    with suspend_events():
        if code is LIST_VARIABLES:
            listener.on_variable_read(None, frame)
        elif is_accessor:
            name = _decode_path(frame.f_locals["key"]) or ""
            if code is GET_VARIABLE:
                listener.on_variable_read(name, frame)
            else:
                listener.on_variable_write(name)
        elif is_import:
            _report_import(listener, frame)
        else:
            listener.on_code(frame)
            return sys.monitoring.DISABLE
    return None


def _report_import(listener: Listener, frame: FrameType) -> None:
    name = frame.f_locals["name"]
    package = frame.f_locals["package"]
    if isinstance(name, str) and (package or not name.startswith(".")):
        listener.on_import(importlib.util.resolve_name(name, package), frame)


def _handle_call(code: CodeType, offset: int, function: object, argument: object) -> object:
    """Inspect a call's first argument. Call sites that can't access a file are disabled."""
    listener = _listener
    if listener is None:
        return None
    is_stat = any(function is stat_function for stat_function in STAT_FUNCTIONS)
    if not is_stat and not is_memoized(function):
        is_path = issubclass(type(argument), str | PurePath)
        if not is_path or not _may_open_natively(function, listener.module_index):
            return sys.monitoring.DISABLE
    if _thread_state.is_suspended or not listener.is_recording():
        return None
    frame = sys._getframe(1)
    with suspend_events():
        if is_memoized(function):
            listener.on_memoized_call(function)
            return sys.monitoring.DISABLE
        path = _decode_path(argument)
        if path and is_stat:
            is_standard = get_module_name(frame).partition(".")[0] in sys.stdlib_module_names
            uses_metadata = not is_standard or code.co_name in METADATA_FUNCTIONS
            is_metadata = uses_metadata and function is not os.access
            listener.on_read(Kind.METADATA if is_metadata else Kind.EXISTENCE, path, frame, True)
        elif path and WRITER_NAME.fullmatch(str(getattr(function, "__name__", ""))):
            if get_file_type(path) != "directory":
                listener.on_write(path, True)
        elif path and not path.endswith(".py"):
            file_type = get_file_type(path)
            if file_type == "file" or (file_type == "missing" and PurePath(path).is_absolute()):
                listener.on_read(Kind.CONTENT, path, frame, False)
    return None


def _may_open_natively(function: object, module_index: ModuleIndex) -> bool:
    """Return whether `function` could open a path without raising an audit event."""
    if type(function) is FunctionType:
        return module_index.get_origin(str(function.__module__)) is Origin.LIBRARY
    try:
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        if owner is None or isinstance(owner, ModuleType):
            owner = function
        elif not isinstance(owner, type):
            owner = type(owner)
        module_name = getattr(owner, "__module__", None)
        if module_name == "builtins":  # also the default for extension types
            return getattr(builtins, getattr(owner, "__name__", ""), None) is not owner
    except Exception:  # proxies can raise anything on attribute access
        return False
    return module_index.get_origin(str(module_name)) is not Origin.STANDARD_LIBRARY


def get_module_name(frame: FrameType) -> str:
    """Return the name of the module whose code `frame` runs."""
    return str(frame.f_globals.get("__name__", "__main__"))


def _decode_path(value: object) -> str | None:
    if not isinstance(value, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(value)
    return path if len(path) <= MAX_PATH_LENGTH and "\0" not in path else None
