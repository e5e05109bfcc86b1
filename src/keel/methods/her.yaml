stage: online
purpose: For goal environments with sparse reward. It also learns from the goals that it reached by accident.
source: Andrychowicz et al. 2017, arXiv 1707.01495
ours:
  - The learner is SAC where the paper has DDPG. `hindsight` works with td3, ddpg and dqn too.
settings: {learner: sac, hindsight: 4, gamma: 0.98}
