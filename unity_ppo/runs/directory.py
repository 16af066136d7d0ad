"""ML-Agents' layout of `results/<run-id>/`.

`mlagents-learn --resume` cannot load unity-ppo's weights, but still overwrites or deletes every
file of that layout. The weights, model, settings and status therefore each have a backup under a
name that mlagents-learn never writes. The backup applies until mlagents-learn passes its step.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import filelock

from unity_ppo import atomic
from unity_ppo.config.behavior import is_plugin_trainer
from unity_ppo.config.run import CheckpointSettings
from unity_ppo.config.run_paths import is_run_directory
from unity_ppo.config.yaml_reader import get_nested_value, read_yaml_file
from unity_ppo.errors import InputError
from unity_ppo.runs.checkpoint_header import read_checkpoint_header
from unity_ppo.text import format_suggestion

LATEST_CHECKPOINT_NAME = "checkpoint.pt"
BACKUP_LABEL = "last"


def escape_file_name(behavior: str) -> str:
    """Percent-encode the characters of `behavior` that are path syntax or invalid on Windows."""
    unsafe_pattern = r'[<>:"/\\|?*%\x00-\x1f]|[. ]$'
    return re.sub(unsafe_pattern, lambda match: f"%{ord(match[0]):02X}", behavior) or "%"


def is_model_path(path: Path) -> bool:
    """Return whether the command argument `path` names a model file rather than a run."""
    return path.is_file() or path.suffix.lower() == ".onnx"


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return {} if `path` is missing or corrupt. The status only duplicates checkpoint data."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


class TrainerSteps(NamedTuple):
    """The latest step of each trainer, for a behavior that both have trained."""

    unity_ppo: int
    mlagents: int


@dataclass(frozen=True)
class RunDirectory:
    """The paths and metadata files of one run. A `name` parameter is a behavior name."""

    path: Path

    @classmethod
    def from_run_id(cls, settings: CheckpointSettings, run_id: str | None = None) -> "RunDirectory":
        """Return the directory of `run_id`, or else `settings.run_id`, in `results_dir`."""
        return cls(Path(settings.results_dir) / (run_id or settings.run_id))

    @classmethod
    def from_path_or_id(cls, run: str | Path, results_dir: str | Path) -> "RunDirectory":
        """Resolve `run` as the path of a run directory, or otherwise as an id in `results_dir`."""
        candidate, id_path = cls(Path(run)), Path(results_dir) / run
        if is_run_directory(candidate.path) or candidate.list_nested_runs():
            return candidate
        return cls(id_path) if len(candidate.path.parts) == 1 or id_path.is_dir() else candidate

    @classmethod
    def from_id_or_path(cls, run: str, results_dir: str) -> "RunDirectory":
        """Resolve `run` as an id in `results_dir`, as mlagents-learn does, or else as a path."""
        id_path = Path(results_dir) / run
        return cls(id_path) if is_run_directory(id_path) else cls.from_path_or_id(run, results_dir)

    @property
    def log_directory(self) -> Path:
        return self.path / "run_logs"

    @property
    def config_path(self) -> Path:
        return self.path / "configuration.yaml"

    @property
    def status_path(self) -> Path:
        return self.log_directory / "training_status.json"

    @property
    def timers_path(self) -> Path:
        return self.log_directory / "timers.json"

    @property
    def status_backup_path(self) -> Path:
        return self.log_directory / "training_status.backup.json"

    def read_status(self) -> dict[str, Any]:
        """Read training_status.json, or its backup if it is unreadable or was overwritten."""
        status = _read_json_object(self.status_path)
        if get_nested_value(status, "metadata", "unity_ppo_version") or self.is_superseded():
            return status
        return _read_json_object(self.status_backup_path) or status

    def lock_status(self) -> filelock.BaseFileLock:
        """Return the lock that a learner process holds while it reads and rewrites the status."""
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.status.lock"))

    def write_status(self, status: dict[str, Any]) -> None:
        """Write `status` atomically to the backup, then to training_status.json."""
        for path in (self.status_backup_path, self.status_path):
            atomic.write_json(path, status)

    def find_configuration(self) -> Path:
        """Return configuration.yaml, or its backup if it is missing or from mlagents-learn."""
        if self.config_path.is_file() and not self.has_mlagents_configuration():
            return self.config_path
        return self.find_last_trained_configuration()

    def find_last_trained_configuration(self) -> Path:
        """Return the latest saved configuration, ignoring manual edits of configuration.yaml."""
        history = self._list_configuration_history()
        return history[max(history)] if history and not self.is_superseded() else self.config_path

    def is_configuration_lost(self) -> bool:
        """Return whether configuration.yaml is missing or overwritten, and has no backup."""
        is_overwritten = self.has_mlagents_configuration() and not self.is_superseded()
        is_lost = is_overwritten or not self.config_path.is_file()
        return is_lost and not self._list_configuration_history()

    def write_configuration(self, content: bytes) -> None:
        """Write `content`, and append the old and new versions to the history unless unchanged."""
        old_versions = [self.config_path.read_bytes()] if self.config_path.is_file() else []
        for version in (*old_versions, content):
            history = self._list_configuration_history()
            index = max(history, default=0)
            if not history or history[index].read_bytes() != version:
                atomic.write_bytes(self.log_directory / f"configuration-{index + 1}.yaml", version)
        atomic.write_bytes(self.config_path, content)

    def has_mlagents_configuration(self) -> bool:
        """Return whether mlagents-learn wrote configuration.yaml."""
        return self._read_mlagents_configuration() is not None

    def is_superseded(self) -> bool:
        """Return whether mlagents-learn's settings and status are valid, and any backup is not."""
        names = self.get_model_paths()
        return self.has_mlagents_configuration() and not any(map(self.has_unity_ppo_weights, names))

    def read_steps_of_both_trainers(self, name: str) -> TrainerSteps | None:
        """Return the steps if mlagents-learn overwrote unity-ppo's checkpoint.pt in a resume."""
        header = read_checkpoint_header(self.get_latest_checkpoint_path(name))
        if not (header and header.is_from_mlagents) or self._is_restarted_by_mlagents():
            return None
        paths = [self.get_checkpoint_path(name, label) for label in (BACKUP_LABEL, "best")]
        backup_header = next(filter(None, map(read_checkpoint_header, paths)), None)
        return TrainerSteps(backup_header.step, header.step) if backup_header else None

    def _is_restarted_by_mlagents(self) -> bool:
        """Return whether mlagents-learn started the run (with --force) or ran the plugin."""
        if not (options := self._read_mlagents_configuration()):
            return False
        behaviors = options.get("behaviors")
        sections = [*behaviors.values()] if isinstance(behaviors, dict) else []
        sections.append(options.get("default_settings"))
        trainer_types = (get_nested_value(section, "trainer_type") for section in sections)
        has_plugin = any(map(is_plugin_trainer, trainer_types))
        if has_plugin or options["checkpoint_settings"]["resume"] != "true":
            return True
        # Only unity-ppo writes `best_checkpoint`. mlagents-learn keeps it unless run with --force.
        entries = _read_json_object(self.status_path).values()
        was_forced = not any(get_nested_value(entry, "best_checkpoint") for entry in entries)
        return was_forced and bool(entries) and self.status_backup_path.exists()

    def has_unity_ppo_weights(self, name: str) -> bool:
        """Return whether unity-ppo trained the behavior, and mlagents-learn has no higher step."""
        paths = (self.get_checkpoint_path(name, label) for label in (BACKUP_LABEL, "best"))
        if not any(path.exists() for path in paths) or self._is_restarted_by_mlagents():
            return False
        steps = self.read_steps_of_both_trainers(name)
        return not steps or steps.unity_ppo >= steps.mlagents

    def list_fallback_checkpoints(self, name: str) -> list[Path]:
        """Return the fallbacks for checkpoint.pt: its backup, the others by step, then the best."""
        backup_path = self.get_checkpoint_path(name, BACKUP_LABEL)
        paths = set(self.get_behavior_directory(name).glob("*.pt"))
        paths.discard(self.get_latest_checkpoint_path(name))
        # Sort by the step in the name, since copying a directory changes modification times.
        steps = {path: int(re.findall(r"\d*$", path.stem)[0] or -1) for path in paths}
        return sorted(paths, key=lambda path: (path != backup_path, -steps[path]))

    def _list_configuration_history(self) -> dict[int, Path]:
        paths = self.log_directory.glob("configuration-*.yaml")
        paths_by_label = {path.stem.partition("-")[2]: path for path in paths}
        return {int(label): path for label, path in paths_by_label.items() if label.isdecimal()}

    def _read_mlagents_configuration(self) -> dict[str, Any] | None:
        """Return the data if mlagents-learn wrote it (with `resume` and no `lockstep`), or None."""
        with suppress(InputError):
            data = read_yaml_file(self.config_path)
            if get_nested_value(data, "checkpoint_settings", "resume") and "lockstep" not in data:
                return data
        return None

    def get_behavior_directory(self, name: str) -> Path:
        """Return the directory of the behavior's checkpoints and metrics."""
        return self.path / escape_file_name(name)

    def get_model_path(self, name: str) -> Path:
        """Return the path of the behavior's latest ONNX model."""
        return self.path / f"{escape_file_name(name)}.onnx"

    def get_best_model_path(self, name: str) -> Path:
        """Return the path of the behavior's best ONNX model."""
        return self.path / f"{escape_file_name(name)}-best.onnx"

    def get_checkpoint_path(self, name: str, label: int | str) -> Path:
        """Return the path of the checkpoint with `label`, which is a step, `last` or `best`."""
        return self.get_behavior_directory(name) / f"{escape_file_name(name)}-{label}.pt"

    def get_latest_checkpoint_path(self, name: str) -> Path:
        """Return the path of the behavior's checkpoint.pt."""
        return self.get_behavior_directory(name) / LATEST_CHECKPOINT_NAME

    def resolve_checkpoint(self, name: str, checkpoint: str) -> tuple[Path, Path]:
        """Return the .pt and .onnx paths for `checkpoint`, which is `last`, `best` or a step."""
        if checkpoint == "last":
            return self.get_latest_checkpoint_path(name), self.get_model_path(name)
        if checkpoint == "best":
            return self.get_checkpoint_path(name, "best"), self.get_best_model_path(name)
        saved_steps = list(map(str, self.list_saved_steps(name)))
        if (step := re.sub("[,_]", "", checkpoint)) not in saved_steps:
            choices = ", ".join(["last", "best", *saved_steps])
            raise InputError(f"{name} has no checkpoint {checkpoint!r}. Choose {choices}.")
        path = self.get_checkpoint_path(name, step)
        return path, path.with_suffix(".onnx")

    def list_saved_steps(self, name: str) -> list[int]:
        """Return the steps of the behavior's numbered checkpoints, in ascending order."""
        paths = self.get_behavior_directory(name).glob("*.pt")
        labels = (path.stem.removeprefix(f"{escape_file_name(name)}-") for path in paths)
        return sorted(map(int, filter(str.isdecimal, labels)))

    def get_model_paths(self) -> dict[str, Path]:
        """Return the path of each behavior's latest ONNX model, keyed by behavior name."""
        names = (unquote(path.parent.name) for path in self.list_latest_checkpoints())
        return {name: self.get_model_path(name) for name in names}

    def get_only_behavior(self) -> str:
        """Return the behavior's name, or raise `InputError` unless there is exactly one."""
        model_paths = self.get_model_paths()
        if len(model_paths) > 1:
            names = [path.name for path in model_paths.values()]
            raise InputError(f"{self.path} has the models {names}. Name one behavior.")
        if not model_paths:
            raise self.make_not_found_error("model")
        return next(iter(model_paths))

    def make_not_found_error(self, artifact: str) -> InputError:
        """Return the error for a missing `artifact`, such as "model", with suggested run ids."""
        if run_ids := [run.path.name for run in self.list_nested_runs()]:
            return InputError(f"{self.path} contains several runs. Name one: {', '.join(run_ids)}.")
        return InputError(f"{self.path} has no {artifact}.{self.suggest_run_id()}")

    def list_nested_runs(self) -> list["RunDirectory"]:
        """Return the subdirectories that contain a configuration.yaml."""
        subdirectories = map(RunDirectory, sorted(self.path.glob("*")))
        return [run for run in subdirectories if run.config_path.is_file()]

    def list_latest_checkpoints(self) -> list[Path]:
        """Return the checkpoint.pt path, possibly missing, of each behavior that has a .pt file."""
        return sorted({path.with_name(LATEST_CHECKPOINT_NAME) for path in self.path.glob("*/*.pt")})

    def is_used(self) -> bool:
        """Return whether `path` has entries other than run_logs, which a failed start creates."""
        return any(entry != self.log_directory for entry in self.path.glob("*"))

    def suggest_run_id(self) -> str:
        """Return a sentence that suggests a similar existing run id, or an empty string."""
        names = (path.name for path in self.path.parent.glob("[!.]*"))
        return format_suggestion(self.path.name, (name for name in names if name != self.path.name))
