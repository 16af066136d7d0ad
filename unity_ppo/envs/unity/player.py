"""The process and log files of a launched Unity player."""

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from unity_ppo.config.executables import format_launch_error
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.supervisor import WorkerMonitor
from unity_ppo.envs.unity.reaper import Reaper
from unity_ppo.errors import InputError

NO_DECISIONS_HINT = "An agent needs a Decision Requester, and the Behavior Type Default"
_LOG_TAIL_BYTES = 1500


class PlayerProcess:
    """Launches `build`, which connects to `port`, and restarts it after a failure."""

    def __init__(
        self, index: int, build: Path, port: int, config: RunSettings, log_dir: Path, reaper: Reaper
    ) -> None:
        self.monitor = WorkerMonitor(f"Player {index}", config.env_settings)
        self._reaper, self._is_stopped = reaper, True
        self._limit_mib = config.env_settings.max_message_mib
        self._log_path = (log_dir / f"Player-{index}.log").absolute()
        # Errors before Unity opens its log, such as a missing library, appear only on stderr.
        self._stderr_path = self._log_path.with_suffix(".stderr.log")

        engine_settings, env_args = config.engine_settings, config.env_settings.env_args
        self._command = [str(build)]
        if engine_settings.no_graphics or (engine_settings.no_graphics_monitor and index > 0):
            self._command += ["-nographics", "-batchmode"]
        self._command += ["--mlagents-port", str(port)]
        if "-logfile" not in map(str.lower, env_args):
            self._command += ["-logFile", str(self._log_path)]
        self._command += env_args
        self._launch_process()

    def get_failure_reason(self, is_connected: bool) -> str | None:
        """Return the failure reason, or None. The player must not be awaiting a reply."""
        if (exit_code := self._process.poll()) is not None:
            # C# gRPC uses this error text too. Unity's shutdown log follows it, so read 64 KiB.
            if "larger than max" in self._read_log_tails(1 << 16):
                return f"sent a message above {self._limit_mib} MiB. Increase --max-message-mib"
            return f"exited with code {exit_code}"
        if not (duration := self.monitor.expired_timeout):
            return None
        if not is_connected:
            return (
                f"did not connect in {duration}. Check that the build's first scene has an "
                "Agent, pass --no-graphics if there is no display, or increase --timeout-wait"
            )
        if not self.monitor.has_progress:
            return f"connected, but requested no decision in {duration}. {NO_DECISIONS_HINT}"
        return f"timed out after {duration} (--timeout-wait)"

    def restart(self, reason: str, any_has_progress: bool) -> None:
        self.stop(deadline=0)
        self.monitor.check_restart_limit(reason, any_has_progress, self._read_log_tails())
        self._launch_process()

    def relaunch(self, deadline: float) -> None:
        """Stop the player by `deadline` and launch it again. No restart limit applies."""
        self.stop(deadline)
        self._launch_process()
        self.monitor.record_heartbeat()

    def stop(self, deadline: float) -> None:
        """Wait for the player to exit until `deadline` (`time.monotonic`), then kill it."""
        if self._is_stopped:
            return
        self._is_stopped = True
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        # Kill child processes too, because the build can be a wrapper script.
        with suppress(OSError, psutil.Error):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            elif self._process.poll() is None:
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
        self._process.kill()
        self._process.wait()

    def _launch_process(self) -> None:
        # Unity overwrites its log at launch, so rename the log that records the crash.
        if self._log_path.exists():
            paths = (self._log_path.with_suffix(f".{index}.log") for index in itertools.count(1))
            # On Windows, a player that was just killed can still have the file open.
            with suppress(PermissionError):
                self._log_path.rename(next(path for path in paths if not path.exists()))
        with self._stderr_path.open("ab") as stderr_file:
            self._stderr_offset = stderr_file.tell()
            try:
                self._process = self._reaper.start_player(self._command, stderr_file)
            except OSError as error:
                raise InputError(format_launch_error(Path(self._command[0]), error)) from None
        self._is_stopped = False

    def _read_log_tails(self, byte_count: int = _LOG_TAIL_BYTES) -> str:
        tails = ""
        for path, start in ((self._log_path, 0), (self._stderr_path, self._stderr_offset)):
            if path.exists() and (size := path.stat().st_size) > start:
                with path.open("rb") as file:
                    file.seek(max(start, size - byte_count))
                    tails += f"\nEnd of {path}:\n{file.read().decode(errors='replace').rstrip()}"
        return tails
