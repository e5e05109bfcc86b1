# Teaches a 135M model to route support tickets: a few examples show it the format, and RL does the rest.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.py:train
  system: Reply with the one word that labels the message.
reward: exact
stages:
  - sft: {examples: 25, prompts: 25, steps: 5}
  - rl: {method: grpo, steps: 40, prompts: 12, samples: 8, max_tokens: 8}
