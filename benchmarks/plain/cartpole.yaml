# This CartPole configuration uses only ML-Agents settings, in order to compare defaults.
env_settings:
  gym_id: CartPole-v1
  num_envs: 16

behaviors:
  CartPole:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      num_epoch: 6
      learning_rate: 2.0e-3
      beta: 1.0e-3
      lambd: 0.95
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 2
    time_horizon: 128
    max_steps: 200000
    summary_freq: 20000
