# Turns a message to an instrument workshop into a repair ticket. The rows are made up and model-labelled.
name: tickets
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.jsonl
  system_prompt: Write a JSON repair ticket with instrument, part, fault and priority.
training:
  epochs: 2
  learning_rate: 1e-3
evaluation:
  before_training: true
