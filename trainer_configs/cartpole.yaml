# Gymnasium's CartPole, which is solved at a mean return of 475. The maximum return is 500.
env_settings:
  gym_id: CartPole-v1
  num_envs: 8

behaviors:
  CartPole:
    trainer_type: ppo
    hyperparameters:
      optimizer: soap
      batch_size: 256
      buffer_size: 512
      num_epoch: 3
      learning_rate: 8.0e-3
      beta: 1.0e-3
      lambd: 0.95
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 2
      activation: tanh
    reward_signals:
      extrinsic:
        gamma: 0.99
    time_horizon: 1000
    max_steps: 100000
    summary_freq: 10000
