"""Checks exported difficulty levels with fresh matches, and times the comparisons of `eval`."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from commands import run_command
from tables import print_table

# The hyperparameters are those that `init` writes for this scene.
_CONFIG = """\
behaviors:
  Duel:
    max_steps: 60000
    hyperparameters: {buffer_size: 2048, batch_size: 256, num_epoch: 4}
    network_settings: {normalize: true}
    self_play: {}
env_settings: {env_path: unity-ppo-sim, env_args: [--scene, duel, --agents, "64"]}
"""
_FRESH_MATCH_COUNT = 1000
_LARGE_RUN_FLAGS = [
    "--set=network_settings.hidden_layers=[512,512,512]",
    "--set=checkpoint_interval=1000",
    "--set=keep_checkpoints=15",
    "--max-steps=15000",
]


def measure_levels(directory: str, seed: int) -> list[str]:
    """Train with `seed`, export three levels, and return a row with their fresh matches."""
    run_id = f"seed-{seed}"
    run_command(directory, "train", "duel.yaml", f"--run-id={run_id}", f"--seed={seed}")
    _, output = run_command(directory, "eval", run_id, "--levels=3", "--json", f"--seed={seed + 1}")
    levels = json.loads(output)["levels"]
    steps = ", ".join(level["participant"].partition("@")[2] for level in levels)
    cells, is_ordered = [], True
    # The seeds differ from that of the round robin, whose matches selected the levels.
    for match_seed, (weaker, stronger) in enumerate(itertools.pairwise(levels), seed + 2):
        models = stronger["paths"]["Duel"], "--against", weaker["paths"]["Duel"]
        flags = f"--episodes={_FRESH_MATCH_COUNT}", f"--seed={match_seed}", "--json"
        match = json.loads(run_command(directory, "eval", *models, *flags)[1])["match"]
        low, high = match["interval"]
        cells.append(f"{match['score']:.0%} ({low:.0%} to {high:.0%})")
        is_ordered &= low > 0.5
    return [str(seed), steps, *cells, "yes" if is_ordered else "no"]


def measure_durations(directory: str, run_id: str) -> list[str]:
    """Return a row with the seconds that each comparison of the steps of `run_id` takes."""
    table_seconds, _ = run_command(directory, "eval", f"{run_id}@all")
    rating_seconds, output = run_command(directory, "eval", run_id, "--round-robin", "--json")
    level_seconds, _ = run_command(directory, "eval", run_id, "--levels=3")
    durations = (f"{seconds:.1f}" for seconds in (table_seconds, rating_seconds, level_seconds))
    return [str(len(json.loads(output)["ratings"])), *durations]


def benchmark_levels(seed_count: int = 3) -> None:
    """Print the scores of the levels of `seed_count` runs, and the durations of the commands."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "duel.yaml").write_text(_CONFIG)
        header = ["Seed", "Steps of the levels", "Medium against easy", "Hard against medium"]
        rows = (measure_levels(directory, 100 * index) for index in range(seed_count))
        print_table([*header, "Both intervals above 50%"], rows)
        run_command(directory, "train", "duel.yaml", "--run-id=large", *_LARGE_RUN_FLAGS)
        runs = {"2 x 128": "seed-0", "3 x 512": "large"}
        print_table(
            ["Units", "Models", "`RUN@all`, s", "`--round-robin`, s", "`--levels 3`, s"],
            ([label, *measure_durations(directory, run_id)] for label, run_id in runs.items()),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="the number of training runs")
    benchmark_levels(parser.parse_args().seeds)
