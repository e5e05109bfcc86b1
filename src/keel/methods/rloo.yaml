stage: rl
purpose: Plain REINFORCE on whole answers, with the other samples of the prompt as an unbiased baseline.
source: Ahmadian et al. 2024, Back to Basics, arXiv 2402.14740
ours:
  - The KL term is off. `kl` adds it to the loss, where the paper subtracts it from the reward.
settings:
  advantage: leave_one_out
  objective: reinforce
  reduction: episode_sum
