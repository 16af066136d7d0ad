"""The run loop, the learners, checkpoints, curricula and self-play."""
