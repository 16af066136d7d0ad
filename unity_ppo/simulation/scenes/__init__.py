"""The simulated scenes, keyed by the values of `--scene`."""

from unity_ppo.simulation.academy import Scene
from unity_ppo.simulation.scenes.ball import Ball, StrongWindBall, WindyBall
from unity_ppo.simulation.scenes.delayed_rewards import Delay, Door, Lock, Recall, TimeLimit
from unity_ppo.simulation.scenes.protocol import Dormant, Frames, Identity, Masks
from unity_ppo.simulation.scenes.reacher import Reacher
from unity_ppo.simulation.scenes.sensors import Buffer, Camera, Faulty, Goal, Grid, Images, Mimic
from unity_ppo.simulation.scenes.teams import Attacker, Defender, Duel, Keeper, Rescue, Striker
from unity_ppo.simulation.scenes.walker import Walker
from unity_ppo.simulation.scenes.walker2d import Walker2d

SCENES: dict[str, Scene] = {
    "3dball": [Ball],
    "3dball-wind": [WindyBall],
    "3dball-strong-wind": [StrongWindBall],
    "reacher": [Reacher],
    "walker": [Walker],
    "walker2d": [Walker2d],
    "identity": [Identity],
    "masks": [Masks],
    "timelimit": [TimeLimit],
    "teams": [Striker, Keeper],
    "camera": [Camera],
    "images": [Images],
    "grid": [Grid],
    "buffer": [Buffer],
    "goal": [Goal],
    "recall": [Recall],
    "lock": [Lock],
    "duel": [Duel],
    "siege": [Attacker, Defender],
    "rescue": [Rescue],
    "mimic": [Mimic],
    "nan": [Faulty],
    "frames": [Frames],
    "delay": [Delay],
    "door": [Door],
    "dormant": [Dormant],
}
