"""Trains through `unity_ppo.train`, with both callbacks."""

import argparse

import unity_ppo

parser = argparse.ArgumentParser(description=__doc__)
for name in ("config", "--seed", "--env", "--num-envs"):
    parser.add_argument(name)
parser.add_argument("--env-args", nargs=argparse.REMAINDER)
unity_ppo.train(**vars(parser.parse_args()), on_episode=id, on_summary=id)
