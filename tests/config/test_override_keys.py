"""An unknown key in an override is an error, even where it only causes a warning in a file."""

from pathlib import Path

import pytest

import unity_ppo
from unity_ppo.config.loader import load_config_data
from unity_ppo.tools.sweep.plan import make_plan

CONFIG_YAML = """\
default_settings: {network_settings: {obsolete: 1}, reward_signals: {extrinsic: , curiosity: }}
behaviors: {Walker: }
environment_parameters: {mass: 1, goal1: 1}
"""


@pytest.mark.parametrize(
    ("assignment", "suggestion"),
    [
        ("network_settings.hiden_units=8", "hidden_units"),
        ("network_settings={normalise: true}", "normalize"),
        ("network_settings.normalise=null", "normalize"),
        ("behaviors.Walker.network_settings.memory.memory_sise=8", "memory_size"),
        ("self_play.windw=3", "window"),
        ("behavioral_cloning={demo_path: a, strenght: 1}", "strength"),
        ("torch_settings.devise=cpu", "device"),
        ("reward_signals.curiosty=null", "curiosity"),
        ("max_step=5", "max_steps"),
        ("behaviors.Walkr.max_steps=5", "Walker"),
        ("environment_parameters.mas=5", "mass"),
        (
            "environment_parameters.p={curriculum: [{value: 1, completion_criteria: "
            "{behavior: Walker, treshold: 1}}, {value: 2}]}",
            "threshold",
        ),
    ],
)
def test_mistyped_set_key_is_an_error_with_a_suggestion(cli, assignment, suggestion):
    Path("c.yaml").write_text(CONFIG_YAML)
    cli("check", "c.yaml", "--set", assignment, expected_code=2)
    assert f"Did you mean `{suggestion}`?" in cli.stderr


def test_new_names_are_accepted_and_the_files_unknown_keys_only_warn(cli):
    Path("c.yaml").write_text(CONFIG_YAML)
    assignments = ["environment_parameters.goal2=2", "environment_parameters={mas: 2}"]
    assignments += ["behaviors.Keeper.max_steps=1e6", "network_settings.normalize=true"]
    output = cli("check", "c.yaml", *(f"--set={assignment}" for assignment in assignments))
    assert all(name in output for name in ("goal2:", "mas:", "Keeper:"))
    assert "obsolete: ignored" in cli.stderr


def test_set_rejects_fallback_keys(cli):
    cli("check", "walker.yaml", "--set=fallback.env_settings.num_envs=2", expected_code=2)
    assert "Omit `fallback.`" in cli.stderr


@pytest.mark.parametrize(
    ("keywords", "suggestion"),
    [({"network_settings": {"hiden_units": 8}}, "hidden_units"), ({"num_env": 2}, "num_envs")],
)
def test_mistyped_keyword_is_an_error(cli, keywords, suggestion):
    with pytest.raises(unity_ppo.InputError, match=f"Did you mean `{suggestion}`"):
        unity_ppo.train(env="missing", **keywords)


def test_mistyped_key_in_one_search_value_rejects_the_sweep():
    search = {"hyperparameters": [{"beta": 0}, {"betta": 1}]}
    data = {"env_settings": {"gym_id": "CartPole-v1"}, "sweep": {"search": search}}
    with pytest.raises(unity_ppo.InputError, match="Did you mean `beta`"):
        make_plan(
            load_config_data(data).settings, lambda overrides: load_config_data(data, overrides)
        )
