# Rocks a car up a hill. Reward comes only at the top, which independent noise rarely reaches.
env: MountainCarContinuous-v0
stages:
  - online:
      method: gsde
      steps: 30000
      hidden: [64, 64]
      batch_size: 128
      gamma: 0.995
      n_step: 5
      tau: 0.01
      warmup: 0
      train_every: 32
      temperature: 0.1
      tune_temperature: false
      exploration: {resample: 32}
