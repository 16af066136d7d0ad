# Advantage actor-critic on CartPole, which is solved at a mean return of 475.
env_settings:
  gym_id: CartPole-v1
  num_envs: 16

behaviors:
  CartPole:
    trainer_type: a2c
    hyperparameters:
      returns: monte_carlo
      buffer_size: 1024
      learning_rate: 1.5e-3
      beta: 1.0e-3
      max_grad_norm: 0.5
    network_settings:
      normalize: true
      hidden_layers: [64, 64]
      activation: tanh
    # Stop once solved: without ratio clipping, further training can collapse the policy.
    stop_at_reward: 490
    max_steps: 800000
    summary_freq: 20000
