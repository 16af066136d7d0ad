# Settings for `unity-ppo serve`, with examples/chase.py as the client.
serve:
  observations: 2
  continuous: 2
  exploration_scale: {start: 1.5, end: 1, steps: 10000}
  adopt_every: 5

behaviors:
  Chase:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 5.0e-3
    network_settings:
      normalize: true
      hidden_layers: [32, 32]
    reward_signals:
      extrinsic:
        gamma: 0.8
    max_steps: 20000
    summary_freq: 2000
