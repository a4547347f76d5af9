# A character LSTM with an update after each window of 64 characters. Its state carries over from window to
# window and from batch to batch.
model:
  class_path: examples.characters.CharacterLSTM
data:
  class_path: examples.characters.Sources
  init_args:
    streams: 32
    length: 512
trainer:
  max_epochs: 1
  limit_train_batches: 40
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1 # scores the untrained model, for comparison
  callbacks:
    - class_path: slicewise.TruncatedBPTT
      init_args:
        steps: 64
        update: window
        carry: true
