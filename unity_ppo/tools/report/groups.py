"""Compares the settings of runs, and groups the runs that differ only in their seed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from unity_ppo.runs.reader import RunData

_EXCLUDED_SECTIONS = ("behaviors", "default_settings", "debug", "wandb")
# These keys of `checkpoint_settings` do not determine the policy from which a run starts.
_INVOCATION_KEYS = (
    *("run_id", "results_dir", "resume", "force", "inference", "load_model", "train_model"),
)
_SEED_PATH = ("env_settings", "seed")
_RANDOM_SEED = "-1"
_MAX_LISTED_NAME_COUNT = 3
FlatSettings = dict[tuple[str, ...], str]


class RunGroup(NamedTuple):
    """One run, or several that differ only in their seed. `runs` maps their names to them."""

    name: str
    runs: dict[str, RunData]


def group_runs(runs: Sequence[RunData], merge_seeds: bool = True) -> list[RunGroup]:
    """Return the groups in the order of `runs`. Without `merge_seeds`, each has one run."""
    names = [run.directory.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.directory.path) for run in runs]
    members: dict[Hashable, dict[str, RunData]] = defaultdict(dict)
    used_seeds = set()
    for name, run in zip(names, runs, strict=True):
        settings = _flatten_run_settings(run)
        key: Hashable = name
        if merge_seeds and (seed := settings.get(_SEED_PATH)):
            items = [item for item in settings.items() if not _is_replicate_key(item[0])]
            group_key = frozenset(items), frozenset(run.behaviors)
            # A repeated seed is not an independent sample. mlagents-learn saves a random one as -1.
            if seed == _RANDOM_SEED or (group_key, seed) not in used_seeds:
                used_seeds.add((key := group_key, seed))
        members[key][name] = run
    return [RunGroup(_format_group_name(list(group)), group) for group in members.values()]


def compare_settings(groups: Sequence[RunGroup]) -> dict[str, list[str]]:
    """Map each differing key to one text per group. Runs without a behavior do not affect it."""
    flat_groups = [list(map(_flatten_run_settings, group.runs.values())) for group in groups]
    behaviors = [next(iter(group.runs.values())).behaviors for group in groups]
    differences = {}
    for key in dict.fromkeys(key for group in flat_groups for run in group for key in run):
        values = [dict.fromkeys(run.get(key, "-") for run in group) for group in flat_groups]
        mask = [key[0] != "behaviors" or key[1] in names for names in behaviors]
        if len(set().union(*compress(values, mask))) > 1:
            label = ".".join(key[1:] if key[0] == "behaviors" else key)
            differences[label] = [", ".join(group_values) for group_values in values]
    return differences


def _is_replicate_key(path: tuple[str, ...]) -> bool:
    """Return whether the setting at `path` is a seed or a port, which a sweep varies by trial."""
    is_port = path in (("env_settings", "base_port"), ("env_settings", "editor_port"))
    return is_port or path == _SEED_PATH or path[-2:] == ("sampler_parameters", "seed")


def _format_group_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    listed_names = names if len(names) <= _MAX_LISTED_NAME_COUNT else [names[0], "…", names[-1]]
    return f"{', '.join(listed_names)} ({len(names)} seeds)"


def _flatten_run_settings(run: RunData) -> FlatSettings:
    sections = {key: value for key, value in run.settings.items() if key not in _EXCLUDED_SECTIONS}
    behaviors = {name: run.get_behavior_section(name) for name in run.behaviors}
    return {
        path: value
        for path, value in _flatten_settings({"behaviors": behaviors} | sections)
        if not (path[0] == "checkpoint_settings" and path[-1] in _INVOCATION_KEYS)
    }


def _flatten_settings(data: Any, *path: str) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(data, list) and not any(isinstance(item, dict | list) for item in data):
        yield from [(path, " ".join(map(str, data)))] if data else ()
    elif isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _flatten_settings(value, *path, str(key))
    elif data:
        with suppress(ValueError):
            data = f"{float(data):.12g}"
        yield path, data
