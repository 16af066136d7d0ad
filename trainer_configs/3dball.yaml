# Unity's 3DBall example. Put the build at envs/3DBall, pass its path with --env, or use --editor.
env_settings:
  env_path: envs/3DBall

behaviors:
  3DBall:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      num_epoch: 4
      learning_rate: 1.0e-3
      beta: 1.0e-3
    network_settings:
      normalize: true
    time_horizon: 1000
    max_steps: 200000
    summary_freq: 20000

# If the build is missing, train on a simulation of the scene. The maximum return is 100.
fallback:
  env_settings:
    gym_id: Ball3DSim-v0
    num_envs: 24
