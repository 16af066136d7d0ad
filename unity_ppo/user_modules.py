"""Imports the user modules that settings refer to."""

import importlib
import operator
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from unity_ppo.errors import InputError


def locate_user_module(name: str) -> list[str]:
    """Return the paths from which the top-level package of `name` would load, running no code."""
    spec = PathFinder.find_spec(name.partition(".")[0], [*sys.path, str(Path.cwd())])
    if spec is None:
        return []
    paths = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return sorted({str(Path(path).resolve()) for path in paths})


def import_user_module(name: str, hint: str) -> ModuleType:
    """Import the module `name`, or raise an InputError whose message ends with `hint`."""
    # A console script does not add the working directory to `sys.path`.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        return importlib.import_module(name)
    except Exception as error:  # User code can raise any exception.
        raise InputError(f"Cannot import `{name}`: {error!r}. {hint}") from None


def import_user_class(name: str, key: str) -> type | None:
    """Import `name`, the `module:Class` value of the setting `key`. Return None for a non-class."""
    module_name, _, attribute = name.partition(":")
    module = import_user_module(module_name, f"`{key}` has the form module:Class.")
    try:
        value = operator.attrgetter(attribute)(module)
    except AttributeError:
        return None
    return value if isinstance(value, type) else None
