"""Runs or resumes a sweep, and writes its ranking and its best settings."""

import logging
from contextlib import suppress
from typing import Any

from unity_ppo import atomic
from unity_ppo.collectors.ray.cluster import connect_to_ray, prepare_ray_import
from unity_ppo.config import trust
from unity_ppo.config.differences import list_differences
from unity_ppo.config.run import LOCAL_RAY_ADDRESS, RunSettings
from unity_ppo.config.validation import validate_settings
from unity_ppo.console import ConsoleReporter
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.tools.sweep.plan import (
    ConfigLoader,
    SweepPlan,
    SweepStore,
    format_ranking,
    make_plan,
    make_search_overrides,
    rank_configs,
)
from unity_ppo.training.startup import lock_run_directory, resolve_run_directory

logger = logging.getLogger(__name__)


def run_sweep(loader: ConfigLoader) -> None:
    """Run or resume a sweep. `loader` returns the configuration with additional overrides."""
    prepare_ray_import()
    config = loader([])
    settings, options = config.settings, config.settings.checkpoint_settings
    with ConsoleReporter(settings.debug):
        config.log_warnings()
        store = SweepStore(resolve_run_directory(options).path)
        is_resumed = options.resume
        plan = _load_plan(store, settings, loader) if is_resumed else make_plan(settings, loader)
        with connect_to_ray(settings.ray or LOCAL_RAY_ADDRESS), lock_run_directory(options):
            from unity_ppo.tools.sweep.ray_tune import run_trials

            if not is_resumed:
                store.write_plan(plan)
            trust.grant_permissions(_list_plan_permissions(plan))
            for invalid_config in (variant for variant in plan.variants if variant.problem):
                logger.warning("Skipped %s. %s", invalid_config.values, invalid_config.problem)
            run_trials(plan, store, options)
            _write_results(plan, store)


def _load_plan(store: SweepStore, settings: RunSettings, loader: ConfigLoader) -> SweepPlan:
    """Read the saved plan, and require any permissions that `settings` does not supply."""
    plan, supplied_permissions = store.read_plan(), trust.list_permissions(settings)
    # The current `sweep.search` can also name programs and modules.
    with suppress(InputError):
        supplied_permissions += _list_plan_permissions(make_plan(settings, loader))
    identities = {(permission.key, permission.identity) for permission in supplied_permissions}
    permissions = _list_plan_permissions(plan)
    permissions = [entry for entry in permissions if (entry.key, entry.identity) not in identities]
    trust.require_permissions(permissions, store.plan_path)
    _log_unused_settings(plan, loader)
    return plan


def _list_plan_permissions(plan: SweepPlan) -> list[trust.Permission]:
    """List permissions with `ray: local`, since trials ignore `ray` but may run on other nodes."""
    dumps = (config.settings for config in plan.variants if config.settings)
    saved_settings = (validate_settings(RunSettings, dump) for dump in dumps)
    copies = (settings.model_copy(update={"ray": LOCAL_RAY_ADDRESS}) for settings in saved_settings)
    permissions = (entry for settings in copies for entry in trust.list_permissions(settings))
    return list(dict.fromkeys(permissions))


def _log_unused_settings(plan: SweepPlan, loader: ConfigLoader) -> None:
    config = next((config for config in plan.variants if config.settings), None)
    if not (config and config.settings):
        return
    saved_settings = validate_settings(RunSettings, config.settings)
    try:
        settings = loader(make_search_overrides(config.values)).settings
    except InputError as error:
        logger.warning("Using the saved plan. The current settings are incompatible: %s", error)
        return
    # The seed may be random, and the current `ray` always applies, so neither is compared.
    settings = settings.with_overrides("env_settings", seed=saved_settings.env_settings.seed)
    settings = settings.model_copy(update={"ray": saved_settings.ray})
    if differences := list_differences(saved_settings, settings):
        lines = "".join(f"\n  {line}" for line in differences)
        logger.warning("Using the saved plan. These settings differ (saved -> current):%s", lines)


def _write_results(plan: SweepPlan, store: SweepStore) -> None:
    ranking = rank_configs(plan, store)
    table = format_ranking(ranking)
    atomic.write_bytes(store.directory / "ranking.txt", f"{table}\n".encode())
    logger.info("\n%s\n", table)
    results = (result for entry in ranking if entry.config.settings for result in entry.results)
    is_interrupted = any(result.state == "unfinished" for result in results)
    if ranking[0].finished_count:
        data: dict[str, Any] = (ranking[0].config.settings or {}) | {"ray": None, "max_time": None}
        # With the sweep's `run_id`, `train` would use the sweep directory.
        data["checkpoint_settings"] = data["checkpoint_settings"] | {"run_id": None}
        path = store.directory / "best.yaml"
        atomic.write_bytes(path, RunSettings.model_validate(data).to_yaml().encode())
        logger.info("The best settings%s are in %s.", " so far" * is_interrupted, path)
    elif not is_interrupted:
        raise UnityPpoError("No trial of the sweep finished.")
    if is_interrupted:
        logger.info("The sweep has unfinished trials. Pass --resume to run them.")
