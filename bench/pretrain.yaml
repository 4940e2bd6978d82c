# `scripts/bench pretrain` supplies the text, and gives peers/gpt_torch.py this recipe too.
task: text
model: {architecture: gpt2, tokenizer: characters, layers: 6, heads: 6, width: 384, context: 256, dropout: 0.2, bias: true}
data: {train: tinyshakespeare.txt, validation: none}
training:
  steps: 12
  batch_size: 40
  micro_batch_size: 8
  learning_rate: 6e-4
  warmup_steps: 0
  betas: [0.9, 0.95]
  weight_decay: 0.1
  gradient_clip: 1.0
  seed: 1337
