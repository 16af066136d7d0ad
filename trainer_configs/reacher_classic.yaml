# Standard PPO for Reacher: rollouts of 20 agents x 128 steps, and 10 full-batch epochs per update.
env_settings:
  env_path: envs/Reacher

behaviors:
  Reacher:
    trainer_type: ppo
    hyperparameters:
      batch_size: 2560
      buffer_size: 2560
      num_epoch: 10
      learning_rate: 2.5e-4
      critic_learning_rate: 2.5e-4
      learning_rate_schedule: constant
      epsilon: 0.2
      lambd: 0.95
      beta: 0
    network_settings:
      normalize: true
      hidden_layers: [400, 300]
      activation: relu
      log_deviation: -1
      learn_deviation: false
    reward_signals:
      extrinsic:
        gamma: 0.99
    time_horizon: 128
    max_steps: 600000
    summary_freq: 20000

# If the build is missing, train on a simulation of the scene. It is solved at a mean return of 30,
# and the maximum return is 40.
fallback:
  env_settings:
    gym_id: ReacherSim-v0
    num_envs: 20
