stage: online
purpose: Distils the previous policy into one that sees less, or is smaller.
source: Ross et al. 2011, DAgger, arXiv 1011.0686, as in RSL-RL
ours:
  - It runs as PPO with the surrogate's weight at 0, so a critic is ready if PPO follows.
settings: {learner: ppo, teacher: previous, surrogate: 0, exploration: {name: gaussian, scale: 0.1}}
