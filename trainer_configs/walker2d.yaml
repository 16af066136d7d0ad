# Gymnasium's Walker2d, tuned to reach a return of 3,000 in few steps. The fallback of walker.yaml
# trains for three times as many steps, and reaches a higher final return.
env_settings:
  gym_id: Walker2d-v5
  num_envs: 20

behaviors:
  Walker2d:
    trainer_type: ppo
    hyperparameters:
      optimizer: soap
      batch_size: 320
      buffer_size: 1280
      num_epoch: 4
      learning_rate: 2.5e-3
      beta: 1.0e-2
      lambd: 0.92
    network_settings:
      normalize: true
      activation: tanh
      log_deviation: -0.3
    time_horizon: 1000
    max_steps: 1000000
    summary_freq: 50000
