# REINFORCE on CartPole, which is solved at a mean return of 475.
env_settings:
  gym_id: CartPole-v1
  num_envs: 16

behaviors:
  CartPole:
    trainer_type: reinforce
    hyperparameters:
      optimizer: adamax
      buffer_size: 1024
      learning_rate: 2.5e-3
      beta: 3.0e-3
    network_settings:
      normalize: true
      hidden_layers: [128]
      activation: relu
      dropout: 0.1
    exploration:
      start: 0.1
      end: 0
      steps: 100000
    # Stop once solved: without ratio clipping, further training can collapse the policy.
    stop_at_reward: 490
    max_steps: 800000
    summary_freq: 20000
