"""Theseus, imported quietly: the user's own theseus-ai if there is one, else the bundled copy."""

import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from calibnet import bundled

__all__ = ["th"]

# scikit-sparse 0.5 would break the import, and only the sparse solvers need it.
_STAND_INS: dict[str, Any] = {"sksparse.cholmod": None}
if find_spec("torchkin") is None:  # only for robot arms, and a dependency of it has no wheel
    _STAND_INS["torchkin"] = SimpleNamespace(Robot=None, get_forward_kinematics_fns=None)

# A script in a clone imports the clone, while the bundled copy is in the installed package.
_candidates = [bundled.THESEUS, *(Path(p, "calibnet", bundled.THESEUS.name) for p in sys.path)]
sys.path += [str(path) for path in _candidates if (path / "theseus").is_dir()][:1]
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _installed_modules = {name: sys.modules[name] for name in _STAND_INS if name in sys.modules}
    sys.modules.update(_STAND_INS)
    try:
        import theseus as th
    except ModuleNotFoundError as error:
        error.add_note(
            "Theseus comes with an installed calibnet; run `pip install .` in the clone."
        )
        raise
    finally:
        for _name in _STAND_INS:
            del sys.modules[_name]
        sys.modules.update(_installed_modules)
