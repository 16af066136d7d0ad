"""Gymnasium environments in worker processes."""
