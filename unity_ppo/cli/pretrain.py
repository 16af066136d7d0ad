"""Train a policy on .demo recordings by behavioral cloning, without an environment."""

import argparse

from unity_ppo.cli.flags import add_section_flags, add_set_flag
from unity_ppo.config.loader import load_config
from unity_ppo.config.run import FLAG_SECTIONS

_SETTING_NAMES = {
    "env_settings": {"seed", "image_order"},
    "checkpoint_settings": {"run_id", "results_dir", "force"},
    "torch_settings": {"device", "threads"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="The YAML file of `train`, for its networks.")
    demos_help = "A .demo file, or a directory of them. Default: each behavior's `demo_path`."
    add("--demos", metavar="PATH", help=demos_help)
    behavior_help = (
        "The behavior to train. Default: the file's only behavior, or the recorded name."
    )
    add("--behavior", metavar="NAME", help=behavior_help)
    epochs_help = "Number of passes over the steps. Default: enough for 3,000 gradient steps."
    add("--epochs", type=int, metavar="N", help=epochs_help)
    learning_rate_help = "The initial learning rate, which decays to 0. Default: %(default)s."
    add("--learning-rate", type=float, default=1e-3, metavar="RATE", help=learning_rate_help)
    version_help = "The ML-Agents package version that recorded the files and will run the model."
    add("--package-version", metavar="VERSION", help=version_help)
    add_set_flag(parser)
    for key, names in _SETTING_NAMES.items():
        add_section_flags(parser, key, FLAG_SECTIONS[key], names)


def run_command(options: argparse.Namespace) -> None:
    """Load the configuration, and write the pretrained run."""
    configuration = load_config(options.file, options.overrides)
    from unity_ppo.tools.pretraining import PretrainingOptions, pretrain

    values = {name: getattr(options, name) for name in PretrainingOptions._fields}
    pretrain(configuration, PretrainingOptions(**values))
