stage: online
purpose: PPO with memory, for tasks where one observation does not tell the state.
source: Schulman et al. 2017, arXiv 1707.06347, with the unit of Cho et al. 2014, arXiv 1406.1078
ours:
  - The critic reads the policy's memory, and has none of its own.
  - Gradients reach back `sequence` steps, from the memory that the rollout had there.
settings: {learner: ppo, recurrent: 64, hidden: [64]}
