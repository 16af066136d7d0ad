"""The actor and the critic."""
