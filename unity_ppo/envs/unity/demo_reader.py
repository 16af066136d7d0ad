"""Reads the .demo files of Unity's Demonstration Recorder."""

import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from unity_ppo.envs.base import Actions, BehaviorSpec, StepBatch
from unity_ppo.envs.unity import codec
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.unity_protocol import BrainParameters, DemoMetadata, DemoRecord

logger = logging.getLogger(__name__)
MAX_FILE_BYTES = 1 << 30
_METADATA_BYTES = 33
_CONTINUOUS_SPACE = 1


class Demonstration(NamedTuple):
    """The steps of one agent, read from a .demo file."""

    path: Path
    spec: BehaviorSpec
    batch: StepBatch
    actions: Actions
    """The action that the agent applied after each row. An episode's last row has no action."""


class DemoFile(NamedTuple):
    """A demonstration with the names in its file, and warnings about data that was skipped."""

    demo: Demonstration
    name: str
    behavior: str
    warnings: list[str]


def read_demos(demo_path: str, package: PackageVersion) -> list[Demonstration]:
    """Return the demonstrations of `read_demo_files`."""
    return [file.demo for file in read_demo_files(demo_path, package)]


def read_demo_files(demo_path: str, package: PackageVersion) -> list[DemoFile]:
    """Read a .demo file, or all those in a directory, which must have compatible specs."""
    path = Path(demo_path)
    if not path.exists():
        raise InputError(f"demo_path: {path} does not exist (working directory: {Path.cwd()}).")
    paths = list_demo_paths(path) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"demo_path: the directory {path} has no .demo file.")
    first_file, *other_files = files = [read_demo_file(path, package) for path in paths]
    for file in other_files:
        align_to_spec(file.demo, first_file.demo.spec, str(first_file.demo.path))
    return files


def log_demo_files(demo_path: str, files: list[DemoFile]) -> None:
    """Log the warnings and the step count of `files`, which were read from `demo_path`."""
    for warning in (warning for file in files for warning in file.warnings):
        logger.warning("%s", warning)
    step_count = sum(len(file.demo.batch.agents) for file in files)
    logger.info("%s has %s demonstration steps.", demo_path, f"{step_count:,}")


def list_demo_paths(directory: Path) -> list[Path]:
    """Return the .demo files in `directory`, except hidden ones."""
    return sorted(directory.glob("[!.]*.demo"))


def read_demo_file(path: Path, package: PackageVersion) -> DemoFile:
    """Read and validate the .demo file at `path`. `package` determines the image layout."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
    warnings: list[str] = []
    metadata, parameters, records = _parse_file(path, warnings)
    # Files that were converted from an older format end in an observation without an action.
    if len(records) > 1 and not records[-1].action_info.ByteSize():
        records.pop()
    infos = [record.agent_info for record in records]
    # A .demo file has no package version. Images without axis properties are channels-last.
    spec = codec.read_spec(str(path), _read_action_spec(parameters), infos[0], PackageVersion(None))
    zeros = [0] * len(infos)
    batch = codec.decode_batch(str(path), spec, infos, zeros, zeros, package)
    if not all(np.isfinite(values).all() for values in batch.observations):
        raise InputError(f"{path} contains NaN or infinity in an observation.")
    if batch.ended[:-1].all():
        raise InputError(f"{path} contains no action.")
    # Each record contains the action that preceded its observation.
    action_infos = [record.action_info for record in records[1:]]
    action_rows = _read_action_rows(path, spec, action_infos, ~batch.ended[:-1])
    batch = _skip_invalid_actions(path, spec, batch, action_rows, warnings)
    continuous, discrete = np.hsplit(action_rows, [spec.continuous])
    demo = Demonstration(path, spec, batch, Actions(continuous, discrete.astype(np.int64)))
    behavior = codec.parse_behavior_name(parameters.brain_name)
    return DemoFile(demo, metadata.demonstration_name, behavior, warnings)


def align_to_spec(demo: Demonstration, spec: BehaviorSpec, spec_source: str) -> Demonstration:
    """Return `demo` with the sensors of `spec`. Empty sensors vary by version and are ignored."""
    if _get_shapes(demo.spec) != _get_shapes(spec):
        message = f"{demo.path} has {demo.spec}, but {spec_source} has {spec}"
        raise InputError(f"{message}. Record the demonstration again.")
    arrays = (values for values in demo.batch.observations if values.size)
    empty_array = np.empty((len(demo.batch.agents), 0), np.float32)
    observations = [next(arrays) if sensor.size else empty_array for sensor in spec.sensors]
    return demo._replace(spec=spec, batch=demo.batch._replace(observations=observations))


def _get_shapes(spec: BehaviorSpec) -> tuple[Any, ...]:
    return [sensor.shape for sensor in spec.sensors if sensor.size], spec.continuous, spec.branches


def _parse_file(path: Path, warnings: list[str]) -> tuple[Any, Any, list[Any]]:
    """Return the metadata, the brain parameters and the records, and append to `warnings`."""
    file, is_unclosed = io.BytesIO(content := path.read_bytes()), False
    records: list[Any] = []
    try:
        metadata = DemoMetadata.FromString(_read_message(file))
        file.seek(_METADATA_BYTES)
        parameters = BrainParameters.FromString(_read_message(file))
        # On closing the file, Unity sets the count and appends metadata without a length prefix.
        is_unclosed = metadata.number_steps <= 0
        while (is_unclosed or len(records) < metadata.number_steps) and (
            unread_byte_count := len(content) - file.tell()
        ):
            record = DemoRecord.FromString(_read_message(file))
            if not record.agent_info.observations:
                raise DecodeError
            records.append(record)
    except (DecodeError, UnicodeDecodeError):
        if not (is_unclosed and records):
            message = f"{path} is not a .demo file, or is corrupt after {len(records)} records"
            raise InputError(f"{message}. In a Git LFS checkout, run `git lfs pull`.") from None
        message = (
            f"{path} was not closed by Unity, and is unreadable after {len(records):,} records"
        )
        warnings.append(f"{message}. Its last {unread_byte_count:,} bytes are ignored.")
    if not records:
        raise InputError(f"{path} has no steps.")
    if len(records) < metadata.number_steps:
        warnings.append(f"{path} has {len(records):,} of its {metadata.number_steps:,} records.")
    return metadata, parameters, records


def _read_message(file: io.BytesIO) -> bytes:
    """Read one message that is prefixed with its length as a varint."""
    length = 0
    for shift in range(0, 35, 7):
        byte = file.read(1)
        length |= (int.from_bytes(byte, "little") & 0x7F) << shift
        if byte and byte < b"\x80":
            if len(message := file.read(length)) == length:
                return message
            break
    raise DecodeError


def _read_action_spec(parameters: Any) -> Any:
    spec, sizes = parameters.action_spec, parameters.vector_action_size_deprecated
    if not (spec.num_continuous_actions or spec.discrete_branch_sizes):
        if parameters.vector_action_space_type_deprecated == _CONTINUOUS_SPACE:
            spec.num_continuous_actions = sizes[0] if sizes else 0
        else:
            spec.discrete_branch_sizes.extend(sizes)
    return spec


def _read_action_rows(
    path: Path, spec: BehaviorSpec, infos: list[Any], is_used: np.ndarray
) -> np.ndarray:
    rows = np.zeros((len(infos) + 1, spec.continuous + len(spec.branches)), np.float32)
    for row in np.flatnonzero(is_used):
        info, payload = infos[row], infos[row].continuous_actions
        continuous_actions = np.frombuffer(payload, "<f4", len(payload) // 4)
        values = [*continuous_actions, *info.discrete_actions] or info.vector_actions_deprecated
        if len(values) != rows.shape[1]:
            raise InputError(f"{path}: record {row + 1} has {len(values)} actions for {spec}.")
        rows[row] = list(values)
    return rows


def _skip_invalid_actions(
    path: Path, spec: BehaviorSpec, batch: StepBatch, action_rows: np.ndarray, warnings: list[str]
) -> StepBatch:
    """Truncate `batch` at each action that the policy cannot take, and zero it in `action_rows`.

    Unity records whatever a heuristic writes, such as the value -1 of an input axis.
    """
    discrete = action_rows[:, spec.continuous :]
    is_in_range = ((discrete >= 0) & (discrete < spec.branches)).all(1)
    is_invalid = ~(is_in_range & np.isfinite(action_rows).all(1))
    if not is_invalid.any():
        return batch
    first_index, branches = is_invalid.argmax(), list(spec.branches)
    message = (
        f"{path}: {is_invalid.sum():,} actions are not finite or are outside the branches "
        f"{branches}, such as {action_rows[first_index].tolist()} in record {first_index + 1}"
    )
    batch = batch._replace(truncated=batch.truncated | is_invalid)
    if batch.ended[:-1].all():
        raise InputError(f"{message}. No valid action remains.")
    warnings.append(f"{message}. These steps are skipped.")
    action_rows[is_invalid] = 0
    return batch
