"""Rollout collection on a Ray cluster."""
