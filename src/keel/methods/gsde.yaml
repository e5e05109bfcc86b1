stage: online
purpose: SAC with smooth noise that depends on the state, which spares motors and explores further.
source: Raffin et al. 2021, arXiv 2005.05719
ours:
  - The update draws each sample's noise on its own, and the mean is not clipped.
  - PPO takes it too, as `exploration=gsde`.
settings: {learner: sac, exploration: {name: gsde, resample: 8}}
