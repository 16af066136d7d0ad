"""Times a fork, an export for mlagents-learn and the resume of that export, for two networks."""

import argparse
import statistics
import tempfile

from commands import run_command
from tables import describe_machine, print_table

_HIDDEN_LAYERS = {"2 x 128": "[128,128]", "3 x 2048": "[2048,2048,2048]"}
_ENV_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--scene", "3dball"]


def measure_network(label: str, repeat_count: int) -> list[str]:
    """Return a table row of median seconds. Each `train` starts, takes 100 steps and saves."""
    with tempfile.TemporaryDirectory() as directory:
        layers_flag = f"--set=network_settings.hidden_layers={_HIDDEN_LAYERS[label]}"
        run_command(directory, "train", layers_flag, "--max-steps=100", *_ENV_FLAGS)
        commands = (
            "train --fork-from=ppo --run-id=fork-{index} --max-steps=200",
            "export ppo --format=mlagents --to=back-{index}",
            "train --resume back-{index} --max-steps=200",
        )
        durations = [
            [
                run_command(directory, *command.format(index=index).split())[0]
                for index in range(repeat_count)
            ]
            for command in commands
        ]
    return [label, *(f"{statistics.median(seconds):.1f}" for seconds in durations)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the runs of each command")
    repeat_count = parser.parse_args().repeats
    print(f"{describe_machine()}\n")
    header = ["Units", "`--fork-from`, s", "`export --format mlagents`, s", "`--resume` of it, s"]
    print_table(header, (measure_network(label, repeat_count) for label in _HIDDEN_LAYERS))
