# The same work as peers/sft_trl.py. sft.py sets the model, the rows and their length.
name: sft-benchmark
task: chat
data: {validation: none}
lora: {rank: 16, alpha: 32, dropout: 0}
training: {epochs: 1, batch_size: 8, learning_rate: 2e-4, schedule: linear, warmup_steps: 0, gradient_clip: 1.0, seed: 0}
