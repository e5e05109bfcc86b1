# Routes five intents of Banking77 (Casanueva et al. 2020, CC BY 4.0). Give its two files when you run this:
#   keel train examples/banking77.yaml data.train=train.csv data.eval=test.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.csv
  eval: test.csv
  prompt: text
  answer: category
  where: {category: [card_arrival, change_pin, exchange_rate, request_refund, terminate_account]}
  system: "Reply with the one label that fits: card_arrival, change_pin, exchange_rate, request_refund, terminate_account"
reward: exact
stages:
  - sft: {examples: 20, prompts: 20, steps: 4}
  - rl: {method: grpo, steps: 30, prompts: 12, samples: 8, max_tokens: 8}
