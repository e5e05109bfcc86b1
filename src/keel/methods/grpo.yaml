stage: rl
purpose: Compares several answers to one prompt, and needs no critic.
source: Shao et al. 2024, DeepSeekMath, arXiv 2402.03300
ours:
  - The KL term is off. The paper's weight is `kl=0.04`.
  - The ratio is taken against the sampler's own log-probs, which saves a forward pass.
settings:
  advantage: standardised
  objective: {name: clipped, low: 0.2, high: 0.2}
  reduction: episode_mean
