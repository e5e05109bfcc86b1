# Teaches a simulated cheetah to run. It needs MuJoCo: pip install 'gymnasium[mujoco]'
env: HalfCheetah-v5
stages:
  - online: {method: ppo, steps: 1000000, rollout: 256, hidden: [128, 128], gamma: 0.98, exploration: {scale: 0.5}}
