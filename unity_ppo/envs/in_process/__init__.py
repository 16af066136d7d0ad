"""Adapters for environment objects that are passed to the Python API."""
