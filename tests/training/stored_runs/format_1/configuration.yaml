behaviors:
  Imitation:
    trainer_type: ppo
    max_steps: 800
    time_horizon: 4
    summary_freq: 400
    checkpoint_interval: 500000
    checkpoint_seconds: 300.0
    stop_at_reward: null
    stop_on_plateau: null
    keep_checkpoints: 5
    even_checkpoints: false
    init_path: null
    threaded: false
    hyperparameters:
      batch_size: 64
      buffer_size: 128
      num_epoch: 1
      learning_rate: 0.0003
      beta: 0.005
      epsilon: 0.2
      lambd: 0.95
      learning_rate_schedule: constant
      beta_schedule: constant
      epsilon_schedule: constant
      shared_critic: false
      normalize_values: true
      recompute_advantages: true
      max_grad_norm: null
    network_settings:
      hidden_units: 8
      num_layers: 2
      normalize: true
      deterministic: false
      vis_encode_type: simple
      goal_conditioning_type: hyper
      memory: null
      encoder: null
    reward_signals:
      extrinsic:
        gamma: 0.9
        strength: 1.0
        network_settings:
          hidden_units: 128
          num_layers: 2
          normalize: false
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
      curiosity:
        gamma: 0.99
        strength: 0.1
        network_settings:
          hidden_units: 4
          num_layers: 1
          normalize: true
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
        learning_rate: 0.0003
      rnd:
        gamma: 0.99
        strength: 0.1
        network_settings:
          hidden_units: 4
          num_layers: 1
          normalize: true
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
        learning_rate: 0.0001
      gail:
        gamma: 0.99
        strength: 0.1
        network_settings:
          hidden_units: 4
          num_layers: 1
          normalize: true
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
        learning_rate: 0.0003
        demo_path: imitation.demo
        use_actions: true
        use_vail: true
    self_play: null
    behavioral_cloning:
      demo_path: imitation.demo
      strength: 1.0
      steps: 0
      samples_per_update: 64
      num_epoch: 1
      batch_size: null
  Poca:
    trainer_type: poca
    max_steps: 800
    time_horizon: 4
    summary_freq: 400
    checkpoint_interval: 500000
    checkpoint_seconds: 300.0
    stop_at_reward: null
    stop_on_plateau: null
    keep_checkpoints: 5
    even_checkpoints: false
    init_path: null
    threaded: false
    hyperparameters:
      batch_size: 64
      buffer_size: 128
      num_epoch: 1
      learning_rate: 0.0003
      beta: 0.005
      epsilon: 0.2
      lambd: 0.95
      learning_rate_schedule: constant
      beta_schedule: constant
      epsilon_schedule: constant
      shared_critic: false
      normalize_values: true
      recompute_advantages: true
      max_grad_norm: null
    network_settings:
      hidden_units: 8
      num_layers: 2
      normalize: true
      deterministic: false
      vis_encode_type: simple
      goal_conditioning_type: hyper
      memory:
        sequence_length: 4
        memory_size: 8
      encoder: null
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
        network_settings:
          hidden_units: 128
          num_layers: 2
          normalize: false
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
    self_play:
      save_steps: 300
      team_change: 600
      swap_steps: 100
      window: 2
      play_against_latest_model_ratio: 0.5
      initial_elo: 1200.0
    behavioral_cloning: null
  Sensors:
    trainer_type: ppo
    max_steps: 800
    time_horizon: 4
    summary_freq: 400
    checkpoint_interval: 500000
    checkpoint_seconds: 300.0
    stop_at_reward: null
    stop_on_plateau: null
    keep_checkpoints: 5
    even_checkpoints: false
    init_path: null
    threaded: false
    hyperparameters:
      batch_size: 64
      buffer_size: 128
      num_epoch: 1
      learning_rate: 0.0003
      beta: 0.005
      epsilon: 0.2
      lambd: 0.95
      learning_rate_schedule: constant
      beta_schedule: constant
      epsilon_schedule: constant
      shared_critic: true
      normalize_values: true
      recompute_advantages: true
      max_grad_norm: null
    network_settings:
      hidden_units: 8
      num_layers: 2
      normalize: true
      deterministic: false
      vis_encode_type: simple
      goal_conditioning_type: hyper
      memory: null
      encoder: null
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
        network_settings:
          hidden_units: 128
          num_layers: 2
          normalize: false
          deterministic: false
          vis_encode_type: simple
          goal_conditioning_type: hyper
          memory: null
          encoder: null
    self_play: null
    behavioral_cloning: null
default_settings:
  trainer_type: ppo
  max_steps: 800
  time_horizon: 4
  summary_freq: 400
  checkpoint_interval: 500000
  checkpoint_seconds: 300.0
  stop_at_reward: null
  stop_on_plateau: null
  keep_checkpoints: 5
  even_checkpoints: false
  init_path: null
  threaded: false
  hyperparameters:
    batch_size: 64
    buffer_size: 128
    num_epoch: 3
    learning_rate: 0.0003
    beta: 0.005
    epsilon: 0.2
    lambd: 0.95
    learning_rate_schedule: constant
    beta_schedule: constant
    epsilon_schedule: constant
    shared_critic: false
    normalize_values: true
    recompute_advantages: true
    max_grad_norm: null
  network_settings:
    hidden_units: 8
    num_layers: 2
    normalize: true
    deterministic: false
    vis_encode_type: simple
    goal_conditioning_type: hyper
    memory: null
    encoder: null
  reward_signals:
    extrinsic:
      gamma: 0.99
      strength: 1.0
      network_settings:
        hidden_units: 128
        num_layers: 2
        normalize: false
        deterministic: false
        vis_encode_type: simple
        goal_conditioning_type: hyper
        memory: null
        encoder: null
  self_play: null
  behavioral_cloning: null
env_settings:
  env_path: unity-ppo-sim
  gym_id: null
  editor: false
  env_args:
  - --behaviors
  - '{"Imitation": {"sensors": [[3]], "continuous": 2, "branches": [2]}, "Poca": {"sensors":
    [[3]], "continuous": 2, "branches": [2], "teams": [0, 1], "group_size": 2}, "Sensors":
    {"sensors": [[3], [20, 20, 1], [2, 3], {"frame": [2], "goal": true}], "continuous":
    2, "branches": [2]}}'
  - --agents
  - '4'
  num_envs: 1
  num_areas: 1
  base_port: 5005
  editor_port: 5004
  image_order: auto
  seed: 0
  timeout_wait: 60.0
  max_message_mib: 512
  max_lifetime_restarts: 10
  restarts_rate_limit_n: 1
  restarts_rate_limit_period_s: 60.0
engine_settings:
  width: 84
  height: 84
  quality_level: 5
  time_scale: 20.0
  target_frame_rate: -1
  capture_frame_rate: 60
  no_graphics: false
  no_graphics_monitor: false
checkpoint_settings:
  run_id: format_1
  results_dir: results
  initialize_from: null
  load_model: false
  train_model: false
torch_settings:
  device: null
  precision: auto
environment_parameters:
  level:
    curriculum:
    - name: ''
      value: 1.0
      completion_criteria:
        behavior: Poca
        measure: progress
        statistic: null
        threshold: 0.3
        min_lesson_length: 0
        signal_smoothing: true
        require_reset: false
    - name: ''
      value: 2.0
      completion_criteria:
        behavior: Poca
        measure: reward
        statistic: null
        threshold: 1000.0
        min_lesson_length: 5
        signal_smoothing: true
        require_reset: false
    - name: ''
      value: 3.0
      completion_criteria: null
lockstep: true
max_time: null
debug: false
