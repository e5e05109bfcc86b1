stage: online
purpose: The first choice for real actions when steps are costly.
source: Haarnoja et al. 2018, arXiv 1812.05905
ours:
  - The rate is 1e-3 where the paper has 3e-4, and observations are standardised.
settings: {learner: sac}
