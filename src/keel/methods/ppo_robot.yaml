stage: online
purpose: PPO for many parallel robots, with short rollouts and a rate that follows the KL.
source: Schwarke et al. 2025, RSL-RL; the settings are those of leggedrobotics/rsl_rl
ours:
  - The KL is estimated from the sampled actions, not computed between the distributions.
  - The value loss is not clipped, observations are standardised, and rewards are scaled.
  - There are 64 environments, with four batches in an epoch. For another number, set `batch_size` to six times it.
  - "`privileged`, `symmetry` and `curiosity` depend on the robot, so they are off until set."
settings:
  learner: ppo
  envs: 64
  rollout: 24
  batch_size: 384
  epochs: 5
  hidden: [128, 128, 128]
  activation: elu
  lr: 1e-3
  adaptive_lr: 0.01
  entropy: 0.01
  value_weight: 1
  max_grad_norm: 1
