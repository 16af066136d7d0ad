# Return-weighted replay with a mixture of 20 Gaussians, on the simulated 3DBall, which has two
# continuous actions.
env_settings:
  gym_id: Ball3DSim-v0
  num_envs: 24

behaviors:
  3DBall:
    trainer_type: replay
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      num_epoch: 4
      learning_rate: 3.0e-3
      beta: 1.0e-3
    network_settings:
      normalize: true
      hidden_layers: [64, 64]
      mixture_components: 20
    replay:
      capacity: 20000
    reward_signals:
      extrinsic:
        gamma: 0.95
    max_steps: 200000
    summary_freq: 20000
