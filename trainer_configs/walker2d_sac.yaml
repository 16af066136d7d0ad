# SAC for Gymnasium's Walker2d. It needs far fewer steps than walker2d.yaml, and far more computation
# for each, so these hyperparameters suit a slow environment.
env_settings:
  gym_id: Walker2d-v5
  num_envs: 8

behaviors:
  Walker2d:
    trainer_type: sac
    hyperparameters:
      optimizer: soap
      batch_size: 256
      buffer_size: 1000000
      buffer_init_steps: 2000
      steps_per_update: 2
      learning_rate: 2.0e-3
      learning_rate_schedule: linear
      tau: 0.1
      init_entcoef: 0.1
    network_settings:
      normalize: true
    max_steps: 100000
    summary_freq: 10000
