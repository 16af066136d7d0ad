# Unity's Reacher with 20 arms. Put the build at envs/Reacher, pass its path with --env,
# or use --editor.
env_settings:
  env_path: envs/Reacher

behaviors:
  Reacher:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2560
      num_epoch: 6
      learning_rate: 1.0e-3
      beta: 1.0e-3
    network_settings:
      normalize: true
    reward_signals:
      extrinsic:
        gamma: 0.97
    time_horizon: 1000
    max_steps: 600000
    summary_freq: 20000

# If the build is missing, train on a simulation of the scene. It is solved at a mean return of 30,
# and the maximum return is 40.
fallback:
  env_settings:
    gym_id: ReacherSim-v0
    num_envs: 20
