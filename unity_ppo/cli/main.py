"""The entry point, which dispatches the subcommand and maps errors to messages and exit codes."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from unity_ppo import __version__
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.text import format_suggestion, sanitize_text


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse `arguments`, or `sys.argv` if None. An invalid argument raises InputError."""
    parser = _ArgumentParser(prog="unity-ppo", description="PPO for Unity ML-Agents and Gymnasium.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    core_commands = "init", "check", "train", "report", "eval", "inspect", "export"
    for name in (*core_commands, "pretrain", "push", "pull", "sweep", "serve", "schema"):
        # The import is deferred, so that `main` catches a KeyboardInterrupt during it.
        module = importlib.import_module(f"unity_ppo.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run_command)
        module.add_arguments(command)
    options, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments:
        flags = commands.choices[options.command]._option_string_actions
        hint = format_suggestion(unknown_arguments[0].partition("=")[0], flags)
        raise InputError(f"{unknown_arguments[0]}: unknown argument.{hint}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` and return the exit code."""
    try:
        options = parse_arguments(arguments)
        options.run(options)
    except (UnityPpoError, OSError) as error:
        if logging.getLogger("unity_ppo").level == logging.DEBUG:
            raise
        print(sanitize_text(f"Error: {error}", sys.stderr.encoding), file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return 130
    return 0
