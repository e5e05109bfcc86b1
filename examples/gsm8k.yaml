# Word problems from GSM8K (Cobbe et al. 2021, MIT licence). Give its two files when you run this:
#   keel train examples/gsm8k.yaml data.train=train.jsonl data.eval=test.jsonl
# A 135M model solves few of them, so this shows the mechanics. Set `model` to a larger one for results.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  prompt: question
  answer: answer
reward: math
eval: {examples: 32}
stages:
  - rl: {method: grpo, steps: 10, prompts: 4, samples: 8, max_tokens: 128}
