"""Runs mlagents-learn 1.1.0 on Python 3.12 and NumPy 2, and prints the duration of each update.

Install its packages apart from unity-ppo's, which include another release of mlagents-envs:

    pip install --target DIR --no-deps --ignore-requires-python mlagents==1.1.0 \
        mlagents-envs==1.1.0 cattrs==1.5.0 "setuptools<80"
    pip install attrs h5py six tensorboard

Then set BENCHMARK_MLAGENTS_PATH to DIR.
"""

import importlib
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
from peers import MLAGENTS_PATH_VARIABLE

import unity_ppo  # noqa: F401 (makes mlagents-envs importable with current protobuf and Pillow)


def patch_removed_apis() -> None:
    """Restore the APIs of Python 3.10 and NumPy 1.23 that mlagents uses."""
    sys.path.insert(0, os.environ[MLAGENTS_PATH_VARIABLE])
    importlib.import_module("setuptools")  # Provides distutils.
    np.float = float
    from mlagents.plugins import stats_writer, trainer_type

    # `entry_points()` returned a dictionary. An empty one selects the default plugins.
    for module in (stats_writer, trainer_type):
        module.importlib_metadata = SimpleNamespace(entry_points=dict)


def main() -> None:
    patch_removed_apis()
    from mlagents.trainers import learn
    from mlagents.trainers.trainer.on_policy_trainer import OnPolicyTrainer

    update_policy = OnPolicyTrainer._update_policy

    def time_update(trainer: OnPolicyTrainer) -> bool:
        row_count, start_time = trainer.update_buffer.num_experiences, time.perf_counter()
        is_updated = update_policy(trainer)
        print(f"Updated on {row_count} rows in {time.perf_counter() - start_time} s", flush=True)
        return is_updated

    OnPolicyTrainer._update_policy = time_update
    learn.main()


if __name__ == "__main__":
    main()
