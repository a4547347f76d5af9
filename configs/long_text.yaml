# A Llama on one sequence at a time, which slices cannot cut. Stock Lightning needs over four times the budget.
model:
  class_path: examples.long_text.CharacterLlama
data:
  class_path: examples.characters.Sources
  init_args:
    streams: 1
    length: 2048
trainer:
  max_epochs: 1
  limit_train_batches: 30
  num_sanity_val_steps: -1 # scores the untrained model, for comparison
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 43MiB
    - class_path: examples.memory.PeakMemory
