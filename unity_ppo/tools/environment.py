"""Opens an environment for a tool that runs it without training."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from unity_ppo.collectors.local import LocalCollector
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.factory import select_env
from unity_ppo.processes import StopCondition, handle_stop_signals
from unity_ppo.training.curriculum import Curriculum

logger = logging.getLogger(__name__)


@contextmanager
def open_collector(
    settings: RunSettings, stop: StopCondition, env_object: object = None
) -> Iterator[LocalCollector]:
    """Yield a collector whose `custom_policy` the caller must set. Player logs are temporary."""
    open_env = select_env(settings, env_object)
    with (
        handle_stop_signals(lambda *_: stop.event.set()),
        TemporaryDirectory(ignore_cleanup_errors=True) as log_directory,
        closing(LocalCollector(open_env(Path(log_directory)), settings)) as collector,
    ):
        env = settings.env_settings
        parameters = {} if env.gym_id else settings.environment_parameters
        if samplers := Curriculum(parameters, env.seed, {}).get_samplers():
            values = (f"{name} = {sampler}" for name, sampler in samplers.items())
            logger.info("Environment parameters: %s", ", ".join(values))
            collector.set_parameters(samplers)
        yield collector
