"""The implementation of `unity-ppo report`."""
