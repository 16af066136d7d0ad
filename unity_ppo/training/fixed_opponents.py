"""Loads and validates the exported models in `self_play.opponents`."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager

from unity_ppo.collectors.base import SerializedPolicy
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.errors import InputError
from unity_ppo.export.policy import Policy
from unity_ppo.export.rollout_format import Backend, make_trailer
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.model_references import find_referenced_models

logger = logging.getLogger(__name__)


def check_opponents(settings: RunSettings) -> None:
    """Raise InputError if an opponent is missing or unreadable. Shapes are not known yet."""
    options = settings.checkpoint_settings
    run_path = RunDirectory.from_run_id(options).path.resolve()
    for name, behavior in settings.all_behaviors.items():
        if not behavior.self_play or (options.inference and not behavior.self_play.frozen):
            continue
        # `default_settings` applies to behaviors whose names are not known yet.
        behavior_name = name if name in settings.behaviors else None
        for text in behavior.self_play.opponents:
            with _prefix_errors(name):
                for path in find_referenced_models(text, options.results_dir, behavior_name):
                    if not options.resume and run_path in path.resolve().parents:
                        raise InputError(f"{path} is in the current run. Change --run-id.")
                    Policy.read(path)


def load_opponents(
    settings: RunSettings, behavior: str, spec: BehaviorSpec
) -> dict[str, SerializedPolicy]:
    """Return the policy of each entry of `opponents`. Raise InputError if one mismatches `spec`."""
    self_play, policies = settings.get_behavior_settings(behavior).self_play, {}
    rng = random.Random(f"{settings.env_settings.seed} {behavior} opponents")
    for text in self_play.opponents if self_play else ():
        with _prefix_errors(behavior):
            (path,) = find_referenced_models(
                text, settings.checkpoint_settings.results_dir, behavior
            )
            policy = Policy.read(path)
            if not policy.is_compatible(spec):
                message = f"{path} has {policy.file.spec}, but {behavior} has {spec}."
                hint = "List a model under the behavior whose agents it controls."
                raise InputError(f"{message} {hint}")
        logger.info("%s: loaded the fixed opponent %s.", behavior, path)
        trailer = make_trailer(Backend.EXPORTED_ONNX, rng.getrandbits(63))
        policies[text] = SerializedPolicy(policy.file.content + trailer)
    return policies


@contextmanager
def _prefix_errors(section: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{section}: self_play.opponents: {error}") from None
