# nanoGPT's published CPU recipe. `scripts/bench pretrain` supplies the text, and gives peers/gpt_torch.py this recipe too.
task: text
model: {architecture: gpt2, tokenizer: characters, layers: 4, heads: 4, width: 128, context: 64, dropout: 0, bias: false}
data: {train: tinyshakespeare.txt, validation: 0.1}
training:
  steps: 2000
  batch_size: 12
  learning_rate: 1e-3
  min_learning_rate: 1e-4
  warmup_steps: 100
  betas: [0.9, 0.99]
  weight_decay: 0.1
  gradient_clip: 1.0
  seed: 1337
evaluation: {every: 250, batches: 20}
