"""Users' own code: loading `file.py:Name`, and noticing when it has changed."""

import hashlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from fedloom.settings.errors import FedloomError, Refused
from fedloom.settings.names import choose
from fedloom.settings.references import file_reference

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def load(reference: str) -> tuple[types.ModuleType, str]:
    """Run the file of `file.py:Name`. Returns its module and the name."""
    path, name = file_reference(reference) or (Path(reference), "")
    if not path.is_file():
        raise Refused(f"There is no file {path}. Give the model or algorithm as path/to/file.py:Name.")
    key = f"fedloom_user_{hashlib.sha256(str(path.absolute()).encode()).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(key, path)
    assert spec is not None
    module = sys.modules[key] = importlib.util.module_from_spec(spec)
    if str(path.absolute().parent) not in sys.path:  # for the modules beside it
        sys.path.append(str(path.absolute().parent))
    try:
        exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))  # never from a stale .pyc
    except FedloomError:
        raise
    except (Exception, SystemExit) as error:
        raise Refused(f"{path} fails when it is imported: {error!r}. Mend the file.") from error
    cloudpickle.register_pickle_by_value(module)
    return module, name


def attribute(module: types.ModuleType, name: str) -> Any:
    if name in vars(module):
        return vars(module)[name]
    own = [
        key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
    ]
    return vars(module)[choose(f"name in {Path(str(module.__file__)).name}", name, own)]


@contextmanager
def by_value() -> Iterator[None]:
    """Pickle the user's own modules whole, for workers that do not have their files."""
    known = cloudpickle.list_registry_pickle_by_value()
    files = {
        module: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name not in known and getattr(module, "__name__", None) == name
    }
    own = [
        module
        for module, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and Path(file).is_absolute() and _is_users(file)
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def digest(roots: Iterable[Any]) -> str:
    """A digest of the users' classes and functions among `roots`, and of the code and constants they name.

    Comments and layout do not count, nor does the code of installed libraries.
    """
    facts: list[Any] = []
    seen: set[int] = set()

    def visit_code(code: types.CodeType, scope: dict[str, Any]) -> None:
        facts.append((code.co_code, code.co_names))
        for constant in code.co_consts:
            visit_code(constant, scope) if isinstance(constant, types.CodeType) else visit(constant)
        for value in (scope[name] for name in code.co_names if name in scope):
            if isinstance(value, types.ModuleType) and _is_users(getattr(value, "__file__", sys.executable)):
                visit([vars(value)[name] for name in code.co_names if name in vars(value)])
            visit(value)

    def visit(value: Any) -> None:
        if isinstance(value, bool | int | float | str | bytes | None):
            facts.append(value)
        elif isinstance(value, frozenset | set):
            facts.append(sorted(repr(item) for item in value if isinstance(item, int | str)))
        elif isinstance(value, list | tuple | dict):
            for item in value.items() if isinstance(value, dict) else value:
                if id(item) not in seen and item is not value:
                    visit(item)
        elif isinstance(value, staticmethod | classmethod | property):
            visit(value.fget if isinstance(value, property) else value.__func__)
        elif id(value) not in seen and isinstance(value, type | types.FunctionType):
            seen.add(id(value))
            if isinstance(value, type):
                if _is_users(getattr(sys.modules.get(value.__module__), "__file__", None), value.__module__):
                    visit(
                        [
                            *value.__bases__,
                            *(each for name, each in vars(value).items() if _counts(name, each)),
                        ]
                    )
            elif _is_users((function := inspect.unwrap(value)).__code__.co_filename):
                visit_code(function.__code__, function.__globals__)
                visit([function.__defaults__, function.__kwdefaults__])
                visit(dict(inspect.getclosurevars(function).nonlocals))

    visit(list(roots))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _counts(name: str, value: Any) -> bool:
    return callable(value) or not name.startswith("_")


def _is_users(file: str | None, module: str = "__main__") -> bool:
    if file is None:
        return module == "__main__"
    return not file.startswith((*_LIBRARIES, sys.executable)) and not re.search("(site|dist)-packages", file)
