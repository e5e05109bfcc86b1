stage: online
purpose: A deterministic policy for real actions, with two critics against overestimation.
source: Fujimoto et al. 2018, arXiv 1802.09477
ours:
  - The networks are 256 x 256 where the paper has 400 x 300, the batch is 256, and observations are standardised.
settings: {learner: td3}
