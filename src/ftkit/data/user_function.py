"""Loading a function of the user's own, such as a transform or a scorer."""

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from ftkit.data.cache import digest, file_digest
from ftkit.errors import UserError, nearest

_already_run: ContextVar[dict[Path, ModuleType] | None] = ContextVar("already_run", default=None)


@contextlib.contextmanager
def files_run_once() -> Iterator[None]:
    """Have the functions that the block loads from one file share its module, as they would after an import."""
    token = _already_run.set({})
    try:
        yield
    finally:
        _already_run.reset(token)


class UserFunction:
    """Loads the function that `FILE.py:function` or `module:function` names.

    `key` is the config key or the flag that gave the name. `digest` covers the code, for a cache's key.
    """

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self.subject = f"{key}={name}"
        where, _, function = name.rpartition(":")
        if not where or not function.isidentifier():
            raise UserError(f"Cannot read {self.subject}. Write it as FILE.py:function or module:function.")
        module = self._load(where)
        found = getattr(module, function, None)
        if not callable(found):
            own = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            raise UserError(f"{self.subject}: {where} has no function {function}. {nearest(function, own)}")
        self.function: Callable[..., Any] = found
        self._files = _own_files(module)
        self.digest = digest([function, [file_digest(file) for file in self._files]])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name, so that a worker that is spawned and not forked loads the code itself."""
        return type(self), (self._name, self._key)

    def describe(self, error: BaseException) -> str:
        """Describe an exception that the function raised, with the line of the user's code."""
        return _describe(error, self._files)

    def _load(self, where: str) -> ModuleType:
        """Import a module, or run a file, with the user's folder on the import path."""
        file = Path(where).expanduser().absolute() if where.endswith(".py") else None
        if file and not file.is_file():
            raise UserError(f"{self.subject}: there is no file {file}.")
        try:
            with _importing_from(file.parent if file else Path.cwd()), contextlib.redirect_stdout(sys.stderr):
                return _run_file(file, self._key) if file else importlib.import_module(where)
        except (Exception, SystemExit) as error:
            raise UserError(f"Cannot load {self.subject}: {_describe(error, [file] if file else [])}.") from error


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put a folder first on the import path inside the block."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _run_file(file: Path, key: str) -> ModuleType:
    """Execute a file as a module, from its text, since cached bytecode can outlive a quick edit.

    Each key has a module of its own in `sys.modules`, where pickle looks up a function that goes to a process pool.
    """
    if (known := _already_run.get()) and file in known:
        return known[file]
    module = ModuleType(f"ftkit_user_code_{digest([str(file), key])}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    if known is not None:
        known[file] = module
    return module


def _own_files(module: ModuleType) -> list[Path]:
    """Return the module's file, and those in or below its folder that it imports, directly or not."""
    if not getattr(module, "__file__", None):
        return []
    first = Path(str(module.__file__))
    files, waiting = [first], [module]
    while waiting:
        own = waiting.pop()
        for value in [*vars(own).values(), *map(sys.modules.get, _imported_from(own))]:
            used = inspect.getmodule(value) if inspect.ismodule(value) or callable(value) else None
            file = Path(getattr(used, "__file__", None) or first)
            if used and file not in files and file.is_relative_to(first.parent) and "site-packages" not in file.parts:
                files.append(file)
                waiting.append(used)
    return [file for file in files if file.is_file()]


def _imported_from(module: ModuleType) -> list[str]:
    """Return the modules in the file's `from` imports, since an imported constant does not name its module."""
    file = Path(str(module.__file__))
    text = file.read_text(errors="replace") if file.suffix == ".py" and file.is_file() else ""
    names = re.findall(r"^\s*from\s+([\w.]+)\s+import", text, re.MULTILINE)
    package = module.__package__
    return [importlib.util.resolve_name(name, package) for name in names if package or not name.startswith(".")]


def _describe(error: BaseException, files: list[Path]) -> str:
    """Describe an exception, with the last line of the user's `files` in its traceback."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {str(error).rstrip('.')}"
