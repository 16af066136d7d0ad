"""Kills the players if the trainer exits without stopping them.

A player with no pending request never detects that exit. This module also runs as a script, in a
process that waits for the trainer's end of a pipe to close. That process identifies players by an
environment variable, because the trainer can exit before it receives a new player's process id.
"""

import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

import psutil

# These options detach a child from stdout, Ctrl-C and terminal hangup, on POSIX and on Windows.
_DETACH_OPTIONS: dict[str, Any] = {
    "stdout": DEVNULL,
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_MARKER_VARIABLE = "UNITY_PPO_PLAYER_OF"


class Reaper:
    """Starts players, and the watchdog process that kills them when the trainer exits."""

    def __init__(self) -> None:
        self._marker = uuid.uuid4().hex
        command = [sys.executable, "-m", __name__, self._marker]
        self._process = Popen(command, stdin=PIPE, **_DETACH_OPTIONS)

    def start_player(self, command: list[str], stderr: IO[bytes]) -> Popen:
        """Start `command` in a new process group, with the marker environment variable set."""
        env = os.environ | {_MARKER_VARIABLE: self._marker}
        return Popen(command, stdin=DEVNULL, stderr=stderr, env=env, **_DETACH_OPTIONS)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _kill_players(marker: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_MARKER_VARIABLE) == marker:
                process.kill()


if __name__ == "__main__":
    sys.stdin.read()
    # Retry, because the environment of a starting player becomes readable after a delay.
    for delay in (0, 0.5, 2):
        time.sleep(delay)
        _kill_players(sys.argv[1])
