"""The `unity-ppo` command. Each subcommand is a module whose docstring is its help text."""
