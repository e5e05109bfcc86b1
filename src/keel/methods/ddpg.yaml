stage: online
purpose: TD3's forerunner, with one critic.
source: Lillicrap et al. 2015, arXiv 1509.02971
ours:
  - It keeps TD3's networks, rates and Gaussian noise. The paper's noise is `ou` at scale 0.2.
settings: {learner: td3, critics: 1, policy_delay: 1, target_noise: 0}
