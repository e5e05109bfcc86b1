stage: online
purpose: Oscillators that read no sensor, as the baseline that a locomotion policy should beat.
source: Raffin et al. 2024, arXiv 2310.05808
ours:
  - The oscillators give the action itself. The paper's give joint positions, which a PD controller follows.
  - Members are scored on their first `horizon` steps.
settings: {learner: open_loop}
