# Swings a pendulum up and holds it there.
env: Pendulum-v1
stages:
  - online: {method: sac, steps: 10000, batch_size: 100, hidden: [64, 64], gamma: 0.98}
