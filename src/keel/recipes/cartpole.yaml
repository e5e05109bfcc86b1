# Balances a pole, with the settings of RL Baselines3 Zoo.
env: CartPole-v1
stages:
  - online:
      method: ppo
      steps: 100000
      rollout: 32
      epochs: 20
      gamma: 0.98
      lam: 0.8
      clip: {start: 0.2, end: 0}
      normalize: false
      scale_rewards: false
