"""The Env protocol, and its implementations for Unity, Gymnasium and in-process objects."""
