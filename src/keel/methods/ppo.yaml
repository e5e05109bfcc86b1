stage: online
purpose: The first choice for cheap or parallel environments. It takes any action space.
source: Schulman et al. 2017, arXiv 1707.06347
ours:
  - Observations are standardised and rewards scaled, as Engstrom et al. 2020 found to matter.
  - The value loss is not clipped.
settings: {learner: ppo}
