# pip install gymnasium-robotics. The reward is 1 for each step at the goal, and otherwise 0.
env: {name: gymnasium_robotics:PointMaze_UMaze-v3, time_limit: 150}
eval: {episodes: 50}
stages:
  - online: {method: her, steps: 20000, batch_size: 100, hidden: [64, 64], warmup: 1500}
