"""The implementation of `unity-ppo sweep`."""
