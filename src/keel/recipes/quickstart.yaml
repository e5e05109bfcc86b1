# Teaches a 135M model to route support tickets: a few examples show it the format, and RL does the rest.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.py:train
  system: Reply with the one word that labels the message.
reward: exact
stages:
  - sft: {examples: 10, steps: 4}
  - rl: {method: grpo, steps: 30, prompts: 8, samples: 8, max_tokens: 8, lr: 2e-5}
