# pip install gym-electric-motor. Current control of a series DC motor, whose episodes end only when it breaks a limit.
env: {name: gym_electric_motor:Cont-CC-SeriesDc-v0, time_limit: 200}
eval: {episodes: 30}
stages:
  - online: {method: ddpg, steps: 10000, gamma: 0.9, lr: {start: 1e-3, end: 0}, batch_size: 100, hidden: [64, 64]}
