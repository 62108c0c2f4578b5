"""The modules whose matcher classes a config or a weights file may name.

A class path in a file never causes an import. It is looked up only in the modules that the user
has imported with `--plugin` or `import_plugin`.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from calibnet.errors import InputError

_SOURCE_BY_MODULE: dict[str, str] = {}


def import_plugin(source: Path | str) -> ModuleType:
    """Import a `.py` file or an installed module, and let files name its matcher classes.

    A file's module is named after it: `Mine` in `code/matchers.py` is `matchers.Mine`.
    """
    path, name = Path(source).resolve(), str(source)
    is_file = path.suffix == ".py"
    if is_file:
        if not path.is_file():
            raise InputError(f"there is no file {source}; check the path after --plugin")
        name = path.stem
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
    if not name or name.startswith(".") or "/" in name:
        raise InputError(f"--plugin takes a .py file or a module's name, not {name!r}")
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"cannot import --plugin {source} ({error}); install that module, or give a .py file"
        ) from error
    if is_file and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InputError(f"another module is already named {name}; rename {source}")
    _SOURCE_BY_MODULE[name] = str(path) if is_file else name
    return module


def get_plugins() -> dict[str, str]:
    """Return each plugin's module name, with the argument of `import_plugin` that imports it."""
    return dict(_SOURCE_BY_MODULE)


def find_matcher_class(class_path: str) -> type:
    """Return the matcher class `module.Class`, which a plugin must define."""
    module_name, _, class_name = class_path.rpartition(".")
    if not (_is_in_plugin(module_name) and module_name in sys.modules):
        raise InputError(
            f"the matcher {class_path:.100} is not module.Class of an imported plugin; if you "
            "trust its code, add --plugin with its .py file or its module's name"
        )
    member = vars(sys.modules[module_name]).get(class_name)
    is_matcher = hasattr(member, "match") or hasattr(member, "match_batch")
    if not (isinstance(member, type) and is_matcher and _is_in_plugin(member.__module__)):
        raise InputError(
            f"{module_name} defines no class {class_name:.100} with a match or match_batch method; "
            "check the class path"
        )
    return member


def get_class_path(matcher: object) -> str:
    """Return the class path that names this object's class once its file is a plugin."""
    module_name = type(matcher).__module__
    if module_name == "__main__" and hasattr(sys.modules[module_name], "__file__"):
        module_name = Path(inspect.getfile(type(matcher))).stem
    return f"{module_name}.{type(matcher).__name__}"


def _is_in_plugin(module_name: str) -> bool:
    return any(f"{module_name}.".startswith(f"{name}.") for name in _SOURCE_BY_MODULE)
