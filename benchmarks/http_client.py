"""Posts random episodes to `unity-ppo serve` as fast as it accepts them, and logs the progress.

It runs no policy and encodes its episode once, so that the server is the bottleneck.
"""

import argparse
import itertools
import json
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from unity_ppo.simulation.progress_log import ProgressLog

_EPISODE_LENGTH = 97
_EPISODES_PER_WEIGHTS_REQUEST = 10
_RETRY_SECONDS = 0.02


def send_request(connection: HTTPConnection, path: str, body: bytes | None = None) -> bytes:
    """GET `path`, or POST `body` to it. Return the response's body, and retry on status 429."""
    while True:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        content = response.read()
        if response.status < 400:
            return content
        if response.status != 429:
            raise SystemExit(f"{path} returned status {response.status}: {content.decode()}")
        time.sleep(_RETRY_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mlagents-port", "--observations", "--continuous"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--report", type=Path, required=True)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    shapes = {"observations": [options.observations], "continuous": [options.continuous]}
    episode = {
        key: rng.normal(0, 0.3, (_EPISODE_LENGTH, *shape)).round(6).tolist()
        for key, shape in (shapes | {"rewards": []}).items()
    }
    members = json.dumps(episode).removeprefix("{")
    connection = HTTPConnection("127.0.0.1", options.mlagents_port)
    progress_log, version = ProgressLog(options.report, 0), ""
    for index in itertools.count():
        is_due = index % _EPISODES_PER_WEIGHTS_REQUEST == 0
        if is_due and (weights := send_request(connection, f"/weights?have={version}")):
            version = json.loads(weights)["version"]
        body, start_time = f'{{"id": "{index}", "version": "{version}", {members}', time.time()
        if json.loads(send_request(connection, "/episodes", body.encode()))["status"] == "accepted":
            progress_log.record_decisions(_EPISODE_LENGTH, [])
        progress_log.record_wait(time.time() - start_time)


if __name__ == "__main__":
    main()
