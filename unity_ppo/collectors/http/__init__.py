"""Rollout collection from clients that post episodes over HTTP."""
