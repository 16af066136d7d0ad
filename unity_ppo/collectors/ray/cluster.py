"""Connects to a Ray cluster, or starts a local one that listens only on loopback."""

import importlib.metadata
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from unity_ppo.config.run import LOCAL_RAY_ADDRESS
from unity_ppo.errors import InputError

logger = logging.getLogger(__name__)
# Earlier releases accept unauthenticated connections by default.
_MIN_RAY_VERSION = (2, 61)
_INSTALL_HINT = 'On Python 3.11 or later, install the extra `ray`: ".[ray]" from the clone.'


def prepare_ray_import() -> None:
    """Check the installed Ray version, and set the variables that Ray reads on import."""
    if not importlib.util.find_spec("ray"):
        raise InputError(f"Ray is not installed. {_INSTALL_HINT}")
    version = importlib.metadata.version("ray")
    if tuple(map(int, version.split(".")[:2])) < _MIN_RAY_VERSION:
        raise InputError(f"Ray {version} does not authenticate by default. {_INSTALL_HINT}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would otherwise copy the working directory and install it per worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make nodes started in this context listen on loopback, without a dashboard process.

    Even with the dashboard and usage statistics off, that process calls cloud metadata addresses.
    """
    prepare_ray_import()
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to Ray at `address`. An existing connection is reused and left open."""
    prepare_ray_import()
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            if address.partition(":")[0] in (LOCAL_RAY_ADDRESS, "localhost", "127.0.0.1"):
                stack.enter_context(restrict_to_loopback())
            # TPU detection would also query a cloud metadata address.
            local_options = {"include_dashboard": False, "resources": {"TPU": 0}}
            options = local_options if address == LOCAL_RAY_ADDRESS else {}
            logger.info("Starting Ray." if options else f"Connecting to Ray at {address}.")
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"Cannot use Ray at `{address}`: {error}") from None
            stack.callback(ray.shutdown)
        yield


def change_directory(directory: str) -> None:
    """Change to the trainer's `directory` if it exists, so relative paths resolve identically."""
    if Path(directory).is_dir():
        os.chdir(directory)
