"""Times each interface on sizes that nothing was tuned to, and times resume and export."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from commands import run_command
from tables import print_table
from trials import EVALUATE, PLUGIN, SERVE, UNITY_PPO, Case, run_trial
from unity_speed import ROLE_HEADERS, format_role_cells, make_scene_arguments, make_timed_case

from unity_ppo.config.behavior import PLUGIN_NAME
from unity_ppo.config.executables import SIMULATED_PLAYER

_BEHAVIOR = "Untuned"


@dataclass(frozen=True)
class Sizes:
    """The sizes of a scene, its network and its updates."""

    player_count: int
    agent_count: int
    sensor_sizes: tuple[int, ...]
    action_count: int
    layer_count: int
    layer_width: int
    batch_size: int
    buffer_size: int
    serve_step_count: int
    eval_step_count: int
    """`serve` has no player and `eval` no learner, so each needs its own number of steps."""


SIZES = {
    "Small": Sizes(1, 7, (13, 6), 3, 1, 72, 190, 2_850, 300_000, 60_000),
    "Large": Sizes(3, 37, (411, 58), 17, 4, 330, 1_150, 9_200, 40_000, 200_000),
}


def benchmark_interfaces(labels: list[str] | None) -> None:
    """Print the throughput and CPU profile of each interface in `labels`, or of all."""

    def iter_rows(directory: str) -> Iterator[list[str]]:
        for name, sizes in SIZES.items():
            for label, run in _make_runs(name, sizes, directory).items():
                if not labels or label in labels:
                    trial = run_trial(*run)
                    cells = f"{trial.steps_per_second:,.0f}", f"{trial.startup_seconds:.1f}"
                    yield [name, label, *cells, *format_role_cells([trial])]

    print(*(f"- {name}: {sizes}" for name, sizes in SIZES.items()), "", sep="\n")
    with tempfile.TemporaryDirectory() as directory:
        header = ["Sizes", "Interface", "Steps/s", "Start-up, s", *ROLE_HEADERS]
        print_table(header, iter_rows(directory))


def benchmark_checkpoint_io() -> None:
    """Print the checkpoint timings for two network sizes."""
    header = ["Network", "Checkpoint, MiB", "New run, s", "Resumed run, s", "Export, s"]
    print_table(header, map(_measure_checkpoint_io, (128, 2048)))


def _make_runs(name: str, sizes: Sizes, directory: str) -> dict[str, tuple[str, Case]]:
    """Return the trainer and case of each interface. The model for `eval` goes in `directory`."""
    network = {"normalize": True, "num_layers": sizes.layer_count}
    behavior = {
        "hyperparameters": {"batch_size": sizes.batch_size, "buffer_size": sizes.buffer_size},
        "network_settings": network | {"hidden_units": sizes.layer_width},
        "max_steps": 10**8,
    }
    shape = {"sensors": [[size] for size in sizes.sensor_sizes], "continuous": sizes.action_count}
    scene = make_scene_arguments({_BEHAVIOR: shape}, sizes.agent_count)
    config = {"behaviors": {_BEHAVIOR: behavior}}
    case = make_timed_case(name, config, scene, 40_000, player_count=sizes.player_count)
    plugin_config = {"behaviors": {_BEHAVIOR: behavior | {"trainer_type": PLUGIN_NAME}}}
    serve_settings = {"observations": sum(sizes.sensor_sizes), "continuous": sizes.action_count}
    serve_case = replace(
        make_timed_case(name, config, [], sizes.serve_step_count),
        config=config | {"serve": serve_settings},
        client_command=[sys.executable, str(Path(__file__).with_name("http_client.py"))],
        player_arguments=[f"--{key}={value}" for key, value in serve_settings.items()],
    )
    Path(directory, "config.yaml").write_text(yaml.safe_dump(config))
    train_flags = [f"--run-id={name}", "--max-steps=100", f"--env={SIMULATED_PLAYER}"]
    run_command(directory, "train", "config.yaml", *train_flags, "--env-args", *scene)
    eval_flags = [str(Path(directory, "results", name)), "--episodes=100000"]
    return {
        "Command": (UNITY_PPO, case),
        "Python API": ("python_api.py", case),
        "Plugin": (PLUGIN, replace(case, config=plugin_config)),
        "serve": (SERVE, serve_case),
        "Ray": (UNITY_PPO, replace(case, flags=["--ray"])),
        "eval": (EVALUATE, replace(case, flags=eval_flags, step_count=sizes.eval_step_count)),
    }


def _measure_checkpoint_io(hidden_units: int) -> list[str]:
    """Return a table row with the checkpoint size and the times to train, resume and export."""
    train_arguments = [
        "train",
        "--set",
        f"network_settings.hidden_layers={[hidden_units] * 3}",
        "--gym=WalkerSim-v0",
    ]
    commands = (
        [*train_arguments, "--max-steps=100"],
        [*train_arguments, "--max-steps=200", "--resume"],
        ["export", "ppo"],
    )
    with tempfile.TemporaryDirectory() as directory:
        durations = [run_command(directory, *arguments)[0] for arguments in commands]
        size_mib = next(Path(directory).rglob("checkpoint.pt")).stat().st_size / 2**20
    return [f"3 x {hidden_units}", *(f"{value:.1f}" for value in (size_mib, *durations))]
