"""`dataset.transform`: the user's own function from a row to a row."""

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ftkit.data.cache import digest, file_digest
from ftkit.data.rows import BadRow, excerpt
from ftkit.errors import UserError, nearest


class Transform:
    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._subject = f"{key}={name}"
        where, _, function = name.rpartition(":")
        if not where or not function.isidentifier():
            raise UserError(f"Cannot read {self._subject}. Write it as FILE.py:function or module:function.")
        module = self._load(where)
        found = getattr(module, function, None)
        if not callable(found):
            own = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            raise UserError(f"{self._subject}: {where} has no function {function}. {nearest(function, own)}")
        self._function: Callable[[dict[str, Any]], Any] = found
        self._files = _own_files(module)
        self.digest = digest([function, [file_digest(file) for file in self._files]])

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned rather than forked loads the code itself."""
        return Transform, (self._name, self._key)

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any] | None:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to `ftkit data --json`
                result = self._function(columns)
        except (Exception, SystemExit) as error:
            raise BadRow(f"{self._subject} raised {_describe(error, self._files)}.") from error
        if result is not None and not isinstance(result, Mapping):
            raise BadRow(f"{self._subject} must return a dict of columns or None, and returned {excerpt(result)}.")
        return None if result is None else dict(result)

    def _load(self, where: str) -> ModuleType:
        file = Path(where).expanduser().absolute() if where.endswith(".py") else None
        if file and not file.is_file():
            raise UserError(f"{self._subject}: there is no file {file}.")
        try:
            with _importing_from(file.parent if file else Path.cwd()), contextlib.redirect_stdout(sys.stderr):
                return _run_file(file) if file else importlib.import_module(where)
        except (Exception, SystemExit) as error:
            raise UserError(f"Cannot load {self._subject}: {_describe(error, [file] if file else [])}.") from error


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _run_file(file: Path) -> ModuleType:
    """From its text: cached bytecode can outlive a quick edit."""
    module = ModuleType(f"ftkit_transform_{digest(str(file))}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _own_files(module: ModuleType) -> list[Path]:
    """The module's file, and those in or below its folder that it imports, directly or not."""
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
    """A constant that is imported by name does not say where it came from."""
    file = Path(str(module.__file__))
    text = file.read_text(errors="replace") if file.suffix == ".py" and file.is_file() else ""
    names = re.findall(r"^\s*from\s+([\w.]+)\s+import", text, re.MULTILINE)
    package = module.__package__
    return [importlib.util.resolve_name(name, package) for name in names if package or not name.startswith(".")]


def _describe(error: BaseException, files: list[Path]) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {str(error).rstrip('.')}"
