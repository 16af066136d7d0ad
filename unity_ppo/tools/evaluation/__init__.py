"""The implementation of `unity-ppo eval`."""
