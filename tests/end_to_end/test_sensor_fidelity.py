"""A policy trained in the default asynchronous mode keeps its score when the player runs it."""

import yaml

from tests.command import MANY_AGENTS_ARGS, QUICK_CONFIG, in_process
from unity_ppo.config.yaml_reader import merge_settings
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES

OVERRIDES = {
    "network_settings": {"vis_encode_type": "fully_connected"},
    "reward_signals": {"extrinsic": {"gamma": 0}},
    "max_steps": 6000,
}


@in_process
def test_exported_policy_counts_the_cells_of_single_channel_grids(project):
    config = merge_settings(yaml.safe_load(QUICK_CONFIG), {"default_settings": OVERRIDES})
    (project.directory / "quick.yaml").write_text(yaml.safe_dump(config))
    project.train_scene("grid", player_args=MANY_AGENTS_ARGS)
    assert (
        standalone.evaluate_models(
            SCENES["grid"], {"Grid": project.run_directory / "Grid.onnx"}, 100
        )["Grid"]
        > 9
    )
