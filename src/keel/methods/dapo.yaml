stage: rl
purpose: Keeps exploration and signal alive on long answers, with a higher upper clip and no groups that tie.
source: Yu et al. 2025, DAPO, arXiv 2503.14476
ours:
  - Tied groups are replaced for at most 8 rounds; the step then trains on what it has.
  - The length penalty covers the last fifth of `max_tokens`, as the paper's 4,096 of 20,480 tokens do.
  - A batch gives one update, where the paper takes 16. The upper clip acts with `compose.splits` or `staleness`.
settings:
  shaping: [{name: overlong, share: 0.2}]
  filter: informative
  refill: 8
  advantage: standardised
  objective: {name: clipped, low: 0.2, high: 0.28}
  reduction: token_mean
