"""Typed settings, and their loading from YAML files and command-line flags."""
