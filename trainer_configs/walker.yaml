# Unity's Walker example on 20 players. Put the build at envs/Walker, or pass its path with --env.
env_settings:
  env_path: envs/Walker
  num_envs: 20

engine_settings:
  no_graphics: true

behaviors:
  Walker:
    trainer_type: ppo
    hyperparameters:
      batch_size: 2048
      buffer_size: 20480
      num_epoch: 3
      learning_rate: 3.0e-4
      beta: 5.0e-3
      epsilon: 0.2
      lambd: 0.95
    network_settings:
      normalize: true
      hidden_units: 256
      num_layers: 3
    reward_signals:
      extrinsic:
        gamma: 0.995
    time_horizon: 1000
    max_steps: 30000000
    summary_freq: 30000

# If the build is missing, these settings override those above.
fallback:
  env_settings:
    gym_id: Walker2d-v5
  behaviors:
    Walker:
      hyperparameters:
        batch_size: 512
        buffer_size: 5120
        num_epoch: 8
        learning_rate: 1.0e-3
        beta: 5.0e-3
      network_settings:
        hidden_units: 128
        num_layers: 2
      reward_signals:
        extrinsic:
          gamma: 0.99
      max_steps: 3000000
      summary_freq: 100000
      checkpoint_interval: 1000000
