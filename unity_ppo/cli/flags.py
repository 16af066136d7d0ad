"""Generates command-line flags, compatible with mlagents-learn's, from the settings' fields."""

import argparse
from pathlib import Path

from pydantic.fields import FieldInfo

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.fields import SettingsModel
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import FLAG_SECTIONS, LOCAL_RAY_ADDRESS, RunSettings

_FLAG_NAMES = {
    "env_path": "--env",
    "gym_id": "--gym",
    "device": "--torch-device",
    "load_model": "--load",
    "train_model": "--train",
}
_NARGS = {"env_args": argparse.REMAINDER, "ray": argparse.OPTIONAL}
_METAVARS = {"ray": "ADDRESS", "wandb": "PROJECT", "initialize_from": "RUN", "fork_from": "RUN"}


class _OverrideAction(argparse.Action):
    """Appends each flag to `overrides` as a string, which is validated like a YAML value."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        # Only `--ray` has an optional value.
        value = True if self.nargs == 0 else LOCAL_RAY_ADDRESS if values is self.const else values
        if self.const is None:
            override = Override.from_assignment(str(values))
        else:
            override = Override(self.const, value, self.option_strings[0])
        namespace.overrides = [*namespace.overrides, override]


def add_training_flags(parser: argparse.ArgumentParser, has_players: bool = True) -> None:
    """Add the training flags. Those that configure players are added only if `has_players`."""
    add_set_flag(parser)
    for name in ("max_steps", "stop_at_reward", "stop_on_plateau"):
        _add_field_flag(parser, name, BehaviorSettings.model_fields[name])
    path = "network_settings.deterministic"
    help_text = "Select the mean or arg-max action in every behavior."
    add_flag = parser.add_argument
    add_flag("--deterministic", action=_OverrideAction, const=path, nargs=0, help=help_text)
    for name in ("max_time", "wandb", "debug", *(("lockstep", "ray", "ray_workers") * has_players)):
        _add_field_flag(parser, name, RunSettings.model_fields[name])
    for section_name, section in FLAG_SECTIONS.items():
        names = set(section.model_fields)
        if not has_players and section_name in ("env_settings", "engine_settings"):
            names &= {"seed"}
        add_section_flags(parser, section_name, section, names)
    framework_flags = "--torch", "--tensorflow"
    add_flag(*framework_flags, dest="framework", action="store_true", help=argparse.SUPPRESS)


def add_environment_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the commands that run an environment without training."""
    add_set_flag(parser)
    for name in ("max_time", "debug"):
        _add_field_flag(parser, name, RunSettings.model_fields[name])
    for key in ("env_settings", "engine_settings"):
        add_section_flags(parser, key, FLAG_SECTIONS[key], set(FLAG_SECTIONS[key].model_fields))


def add_results_dir_flag(parser: argparse.ArgumentParser) -> None:
    """Add the `--results-dir` flag."""
    help_text = "The parent directory of the runs."
    parser.add_argument("--results-dir", type=Path, default="results", help=help_text)


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    """Add the `--checkpoint` flag."""
    help_text = "The checkpoint to load: last (the default), best, or a checkpoint's step."
    parser.add_argument("--checkpoint", metavar="NAME", help=help_text)


def add_section_flags(
    parser: argparse.ArgumentParser, key: str, section: type[SettingsModel], names: set[str]
) -> None:
    """Add an argument group `key` with a flag for each field of `section` that is in `names`."""
    group = parser.add_argument_group(key)
    for name, field in section.model_fields.items():
        if name in names:
            _add_field_flag(group, f"{key}.{name}", field)


def add_set_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--set`, and initialise the list `overrides` to which the flags are appended."""
    parser.set_defaults(overrides=[])
    help_text = (
        "Set any key, such as behaviors.Walker.time_horizon=128. A path relative to a behavior, "
        "such as hyperparameters.beta=0, applies to every behavior."
    )
    parser.add_argument("--set", action=_OverrideAction, metavar="KEY=VALUE", help=help_text)


def _add_field_flag(parser: argparse._ActionsContainer, path: str, field: FieldInfo) -> None:
    name = path.rpartition(".")[2]
    nargs = 0 if field.annotation is bool else _NARGS.get(name)
    flag = _FLAG_NAMES.get(name, "--" + name.replace("_", "-"))
    metavar = None if nargs == 0 else _METAVARS.get(name, name.rpartition("_")[2].upper())
    help_text = f"{field.description}" + (f" Default: {field.default}." if field.default else "")
    parser.add_argument(
        flag, action=_OverrideAction, const=path, nargs=nargs, metavar=metavar, help=help_text
    )
