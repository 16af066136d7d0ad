"""The `trainer_type: unity_ppo` plugin, which only mlagents-learn 1.1.0 imports."""
