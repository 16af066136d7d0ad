"""Exceptions that the CLI reports as a message, without a traceback."""


class UnityPpoError(Exception):
    """The run cannot continue."""

    exit_code = 1


class InputError(UnityPpoError):
    """A file, flag or environment is invalid."""

    exit_code = 2


class InvalidStepsError(UnityPpoError):
    """Too many of a collector's steps contain NaN or infinity."""


class WriteError(UnityPpoError):
    """Results could not be written. Training can continue."""
