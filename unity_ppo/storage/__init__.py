"""Rollout and replay buffers, episode tracking and GAE."""
