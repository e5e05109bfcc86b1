stage: online
purpose: For one discrete action, when steps are costly.
source: Mnih et al. 2015; double Q-learning from van Hasselt et al. 2015, arXiv 1509.06461
ours:
  - Targets span three steps and are not corrected for exploration. `n_step=1 double=false` is the original's target.
  - The loss is squared, not clipped. It uses Adam with a falling rate, and standardises observations.
settings: {learner: dqn}
