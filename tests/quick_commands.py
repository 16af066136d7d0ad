"""Runs commands that need no learner in the test process, which is faster than a subprocess."""

import json

from tests.command import TIMEOUT_SECONDS, interrupt_on_timeout
from unity_ppo.cli.main import main


class InProcessCli:
    """Calls the CLI's `main` and captures its output with `capsys`."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, expected_code=0):
        """Run the CLI, check its exit code, store its stderr, and return its stdout."""
        with interrupt_on_timeout(TIMEOUT_SECONDS):
            exit_code = main(list(map(str, arguments)))
        output, self.stderr = self._capsys.readouterr()
        assert exit_code == expected_code, output + self.stderr
        return output

    def run_json(self, command, *arguments, expected_code=0):
        """Run `command` with `--json`, and return its parsed stdout."""
        return json.loads(self(command, "--json", *arguments, expected_code=expected_code))
