"""Weights files. One safetensors file holds a whole cascade of networks and their settings."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.overrides import TorchFunctionMode

from calibnet import bundled
from calibnet.errors import WeightsError
from calibnet.matching.cmrnext.checkpoint import read_checkpoint
from calibnet.matching.cmrnext.network import CmrNext
from calibnet.matching.custom import CustomNetwork, CustomSettings
from calibnet.matching.protocol import BatchMatcher
from calibnet.matching.registry import NETWORK_KINDS, Network, build_matchers
from calibnet.recordings.files import prefix_errors
from calibnet.settings import Settings
from calibnet.storage import write_files

_METADATA_KEY = "calibnet"


class _NetworkEntry(BaseModel):
    kind: str
    settings: dict[str, Any]


class _Header(BaseModel):
    version: Literal[1] = 1
    networks: Annotated[list[_NetworkEntry], Field(min_length=1, max_length=32)]


def load_matchers(settings: Settings) -> list[BatchMatcher]:
    """Return the matchers of `load_configured_networks`, on `settings.device`."""
    return build_matchers(load_configured_networks(settings), settings)


def load_configured_networks(settings: Settings) -> list[Network]:
    """Return those of `settings.weights` and then `settings.matcher`, or else the bundled ones."""
    networks = load_networks(list_configured_weights(settings))
    if settings.matcher:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            custom_settings = CustomSettings(settings.matcher, settings.matcher_arguments)
            networks.append(CustomNetwork(custom_settings))
    return networks


def list_configured_weights(settings: Settings) -> list[Path]:
    is_replaced = settings.matcher and not settings.weights
    return [] if is_replaced else resolve_weights_paths(settings.weights)


def resolve_weights_paths(names: Sequence[Path | str]) -> list[Path]:
    """Return the files that `--weights` refers to. Without any, that is the bundled file."""
    return [bundled.find_weights(name) for name in names or [bundled.WEIGHTS]]


def load_networks(paths: Sequence[Path | str]) -> list[Network]:
    """Return all networks of these files, in order, on the CPU and in evaluation mode."""
    networks = []
    for path in map(Path, paths):
        if not path.is_file():
            raise WeightsError(f"there is no weights file {path}; check the path after --weights")
        with prefix_errors(path):
            if path.suffix == ".safetensors":
                networks += _read_safetensors(path)
            else:
                networks.append(_build_network(CmrNext.kind, *read_checkpoint(path)))
    return networks


def save_networks(networks: Sequence[Network], path: Path) -> None:
    write_files({path: serialize_networks(networks)})


def serialize_networks(networks: Sequence[Network]) -> bytes:
    """Return the content of a `.safetensors` file."""
    entries = [
        _NetworkEntry(
            kind=network.kind,
            settings=_make_settings_adapter(network.kind).dump_python(
                network.settings, mode="json"
            ),
        )
        for network in networks
    ]
    tensors = {
        f"{index}.{key}": tensor.cpu().clone(memory_format=torch.contiguous_format)
        for index, network in enumerate(networks)
        for key, tensor in network.state_dict().items()
    }
    return save(tensors, {_METADATA_KEY: _Header(networks=entries).model_dump_json()})


def _make_settings_adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(NETWORK_KINDS[kind].settings_type)


def _read_safetensors(path: Path) -> list[Network]:
    try:
        with safe_open(path, "pt") as file:
            entries = _Header.model_validate_json((file.metadata() or {})[_METADATA_KEY]).networks
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        settings = [_make_settings_adapter(e.kind).validate_python(e.settings) for e in entries]
    except (SafetensorError, KeyError, ValidationError) as error:
        raise WeightsError(
            "not weights that this release reads; give a whole file from `calibnet train` or "
            "`calibnet pack`, or upgrade calibnet"
        ) from error
    states: dict[str, dict[str, Tensor]] = {str(index): {} for index in range(len(entries))}
    for key, tensor in tensors.items():
        prefix, _, name = key.partition(".")
        if prefix in states:
            states[prefix][name] = tensor
        else:  # the first network then reports it as unexpected
            states["0"][key] = tensor
    kinds = [entry.kind for entry in entries]
    return list(map(_build_network, kinds, settings, states.values(), strict=True))


class _SkipInitialization(TorchFunctionMode):
    """Skips `nn.init`, which on the meta device spends half a second importing SymPy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_initializer = getattr(func, "__module__", None) == "torch.nn.init"
        return None if is_initializer else func(*args, **(kwargs or {}))


def _build_network(kind: str, settings: object, tensors: Mapping[str, Tensor]) -> Network:
    with ExitStack() as stack:
        # On the meta device, settings that contradict the tensors allocate nothing.
        if NETWORK_KINDS[kind].builds_on_meta_device:
            stack.enter_context(torch.device("meta"))
            stack.enter_context(_SkipInitialization())
        network = NETWORK_KINDS[kind].build_network(settings)
    meta_state = network.state_dict()
    expected_shapes = {key: tensor.shape for key, tensor in meta_state.items()}
    actual_shapes = {key: getattr(tensor, "shape", None) for key, tensor in tensors.items()}
    mismatched = sorted({str(key) for key, _ in expected_shapes.items() ^ actual_shapes.items()})
    if mismatched:
        raise WeightsError(
            f"{len(mismatched)} tensors are missing, unexpected or of the wrong shape, such as "
            f"{mismatched[0]}; give the file unchanged"
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise WeightsError("it holds NaN or infinite weights; give an earlier checkpoint")
    if not NETWORK_KINDS[kind].builds_on_meta_device:
        network.load_state_dict(tensors)  # in place, which keeps shared parameters shared
        return network.eval()
    # `to_empty` would spend seconds importing torch's compiler.
    state = {
        key: torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype).copy_(tensors[key])
        for key, meta in meta_state.items()
    }
    network.load_state_dict(state, assign=True)
    return network.eval()
