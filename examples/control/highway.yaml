# pip install highway-env
env: highway_env:highway-fast-v0
eval: {episodes: 30}
stages:
  - online: {method: dqn, steps: 3000, envs: 2, gamma: 0.8, updates: 1, hidden: [64, 64], warmup: 200, target_every: 50}
