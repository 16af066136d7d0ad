"""An environment for `unity-ppo serve serve.yaml`: move to a target. It has no dependencies."""

import json
import math
import random
import sys
import uuid
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import urlopen


def apply_linear(layer, inputs):
    """Return the outputs of the linear `layer` for `inputs`."""
    rows = zip(layer["weights"], layer["biases"], strict=True)
    return [
        sum(weight * value for weight, value in zip(weights, inputs, strict=True)) + bias
        for weights, bias in rows
    ]


def clip_value(value, limit=1):
    """Clip `value` to [-limit, limit]."""
    return max(-limit, min(limit, value))


def sample_gaussian_parameters(policy, features):
    """Sample a mixture component, and return each action's (mean, log_std). Layers use swish."""
    if normalizer := policy["normalizer"]:
        columns = zip(features, normalizer["mean"], normalizer["deviation"], strict=True)
        normalized = ((value - mean) / std for value, mean, std in columns)
        features = [clip_value(value, normalizer["limit"]) for value in normalized]
    for layer in policy["layers"]:
        features = [
            value * (1 + math.tanh(value / 2)) / 2 for value in apply_linear(layer, features)
        ]
    head = policy["continuous"]
    logits = apply_linear(head["components"], features) if head["components"] else [0]
    weights = [math.exp(logit - max(logits)) for logit in logits]
    (component,) = random.choices(range(len(logits)), weights)
    means = apply_linear(head, features)[2 * component : 2 * component + 2]
    return list(zip(means, head["log_deviations"][component], strict=True))


def collect_episode(published):
    """Run 20 steps with the /weights response `published`, and return the body for /episodes."""
    offset, scale = [random.uniform(-1, 1), random.uniform(-1, 1)], published["exploration_scale"]
    is_expert = random.random() < published["expert_chance"]
    observations, actions, rewards = [offset], [], []
    for _ in range(20):
        parameters = sample_gaussian_parameters(published["policy"], offset)
        action = [random.gauss(mean, scale * math.exp(log_std)) for mean, log_std in parameters]
        action = [clip_value(5 * distance) for distance in offset] if is_expert else action
        offset = [offset[axis] - 0.2 * clip_value(action[axis]) for axis in range(2)]
        observations.append(offset)
        actions.append(action)
        rewards.append(-math.hypot(*offset))
    steps = {"observations": observations, "continuous": actions, "rewards": rewards}
    metadata = {"id": uuid.uuid4().hex, "version": published["version"], "expert": is_expert}
    return steps | {"truncated": True} | metadata


def send_request(path, episode=None):
    """GET `path`, or POST `episode` to it. Return the parsed response, and retry on status 429."""
    server_url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:5080"
    body = episode and json.dumps(episode).encode()
    try:
        return json.loads(urlopen(server_url + path, body).read() or "0")
    except HTTPError as error:
        return send_request(path, episode) if error.code == 429 else sys.exit(error.read().decode())


if __name__ == "__main__":
    published = send_request("/weights")
    with suppress(OSError):  # The server closes when training ends.
        while True:
            for _ in range(published["adopt_every"]):
                send_request("/episodes", collect_episode(published))
            published = send_request(f"/weights?have={published['version']}") or published
