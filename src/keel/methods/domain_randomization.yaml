stage: online
purpose: PPO on a machine that differs in each episode, so that the policy survives the real one.
source: Wang et al. 2025, Booster Gym
ours:
  - The ranges are keel's own. Mass, friction and damping apply to MuJoCo environments alone.
  - There are no pushes or terrain, which belong in the environment.
settings:
  learner: ppo
  randomize:
    sensor_noise: [0, 0.02]
    action_gain: [0.9, 1.1]
    action_delay: [0, 1]
    model.body_mass: {scale: [0.8, 1.2], optional: true}
    model.geom_friction: {scale: [0.5, 1.5], optional: true}
    model.dof_damping: {scale: [0.8, 1.2], optional: true}
