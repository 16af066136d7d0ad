"""Write the JSON Schema of the YAML file, for completion in a text editor."""

import argparse
from pathlib import Path

from unity_ppo import atomic
from unity_ppo.config.schema import SCHEMA_COMMENT, SCHEMA_FILE, generate_schema
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=".", help="The output directory.")


def run_command(options: argparse.Namespace) -> None:
    """Write the JSON Schema and print the comment that links a YAML file to it."""
    path = options.folder / SCHEMA_FILE
    atomic.write_json(path, generate_schema())
    message = f"Wrote {path}. Start a YAML file in that directory with:\n{SCHEMA_COMMENT}"
    print(sanitize_text(message))
