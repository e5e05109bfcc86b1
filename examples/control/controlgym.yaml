# pip install --no-deps controlgym. A linear system, with no bounds on its observation or action.
env: {name: linear.py:make, system: toy, n_steps: 100}
eval: {episodes: 30}
stages:
  - online: {method: ppo, steps: 20000}
