# The same work as peers/translate_transformers.py. `scripts/bench translate` supplies the data.
task: seq2seq
model: google-t5/t5-small
data: {train: pairs.csv, source_language: en, target_language: de, validation: none, max_length: 128}
training: {epochs: 1, batch_size: 16, learning_rate: 1e-4, schedule: constant, warmup_steps: 0, shuffle: false}
