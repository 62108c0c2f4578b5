"""Settings from YAML files and from flags, through one parser."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser, Namespace, set_parsing_settings

from calibnet.bundled import find_config
from calibnet.errors import InputError
from calibnet.matching.plugins import import_plugin
from calibnet.settings import AdjustmentSettings, EvaluationSettings, SelectionSettings, Settings

PLUGIN_HELP = (
    "--plugin FILE.py, or --plugin MODULE, imports your code, so that configs and weights can name "
    "its matcher classes. It can be repeated, and is accepted only on the command line."
)
_MAX_CONFIG_BYTES = 256_000
_GROUPS = {
    "": Settings,
    "selection.": SelectionSettings,
    "adjustment.": AdjustmentSettings,
    "evaluation.": EvaluationSettings,
}
_NEVER_EMPTY = {
    prefix + field.name
    for prefix, group in _GROUPS.items()
    for field in fields(group)
    if type(None) not in get_args(field.type)
}
"""The parser lets a YAML null through for any type."""


class SettingsParser(ArgumentParser):
    """Takes every setting as a flag or from `--config`, and raises `InputError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "exit_on_error": False})

    def add_settings(self, hidden: Sequence[str] = ()) -> None:
        """All commands read the same configs; `hidden` keeps what one ignores out of its help."""
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        self.add_argument(
            "--config", action="config", help="A YAML file, or a bundled one such as kitti."
        )
        self.add_argument(
            "--weights",
            type=str,
            nargs="+",
            default=[],
            metavar="FILE",
            help="Matcher files (.safetensors, or CMRNext's .tar), coarse to fine, "
            "in place of the bundled matcher.",
        )
        self.add_argument(
            "--cameras",
            type=str,
            nargs="+",
            default=[],
            metavar="NAME",
            help="Only these cameras, by name or by topic.",
        )
        self.epilog = PLUGIN_HELP
        self.add_class_arguments(Settings, skip={"weights", "cameras"})
        self.add_class_arguments(EvaluationSettings, "evaluation")
        for action in self._actions:
            if action.dest.split(".")[0] in hidden:
                action.help = SUPPRESS

    def parse(self, arguments: Sequence[str]) -> Namespace:
        try:
            # The parser would decode a file by the locale, so it is handed the text.
            parsed = self.parse_args(
                move_configs_first(import_plugins(arguments), _read_config_text)
            )
        except (ArgumentError, UnicodeError, OSError) as error:
            self._raise_input_error(str(error))
        for key, value in parsed.items():
            if value is None and key in _NEVER_EMPTY:
                self._raise_input_error(f"{key} is empty; give it a value or leave it out")
        return parsed

    def _raise_input_error(self, message: str) -> NoReturn:
        raise InputError(f"{' '.join(message.split())[:400]} (see {self.prog} --help)")


def _read_config_text(path: Path) -> str:
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {_MAX_CONFIG_BYTES:,} bytes; is it the right file?")
    return path.read_text("utf-8-sig") + "\n#"  # so that one line is not taken for a path


def move_configs_first(arguments: Sequence[str], form: Callable[[Path], str] = str) -> list[str]:
    """Resolve the names of bundled configs, and put configs first so that flags override them."""
    names, rest = _extract_option(arguments, "--config")
    return [f"--config={form(find_config(name))}" for name in names] + rest


def import_plugins(arguments: Sequence[str]) -> list[str]:
    """Import each `--plugin`, and return the other arguments.

    The parser does not know this option, so that no config file can set it.
    """
    sources, rest = _extract_option(arguments, "--plugin")
    for source in sources:
        import_plugin(source)
    return rest


def _extract_option(arguments: Sequence[str], option: str) -> tuple[list[str], list[str]]:
    """Return the values of each use of `option`, and the remaining arguments."""
    values, rest, tokens = [], [], iter(arguments)
    for token in tokens:
        flag, _, value = token.partition("=")
        if flag == option:
            values.append(value or next(tokens, ""))
        else:
            rest.append(token)
    return values, rest


def build_settings(parsed: Namespace) -> Settings:
    values: dict[str, Any] = {field.name: parsed[field.name] for field in fields(Settings)}
    values["weights"], values["cameras"] = tuple(parsed.weights), tuple(parsed.cameras)
    values["selection"] = SelectionSettings(**parsed.selection.as_dict())
    values["adjustment"] = AdjustmentSettings(**parsed.adjustment.as_dict())
    return Settings(**values)


def build_evaluation_settings(parsed: Namespace) -> EvaluationSettings:
    return EvaluationSettings(**parsed.evaluation.as_dict())


def load_settings(config: Path | str) -> Settings:
    """The settings in a YAML file, or in a bundled config such as `"kitti"`."""
    return build_settings(_parse_config(config))


def load_evaluation(config: Path | str) -> EvaluationSettings:
    """The `evaluation` part of the same file."""
    return build_evaluation_settings(_parse_config(config))


def _parse_config(config: Path | str) -> Namespace:
    parser = SettingsParser(prog="calibnet evaluate")
    parser.add_settings()
    return parser.parse(["--config", str(config)])
