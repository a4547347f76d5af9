# Fine-tunes all of distilgpt2 with AdamW in less memory than its weights, gradients and optimizer state take together
# (1,250 MiB). The state waits in a file. The first run downloads the model.
model:
  class_path: examples.language.LanguageModel
  init_args:
    name: &name distilbert/distilgpt2
data:
  class_path: examples.language.Docstrings
  init_args:
    tokenizer: *name
    batch_size: 8
    length: 64
trainer:
  max_epochs: 1
  limit_train_batches: 4
  num_sanity_val_steps: -1 # scores the pretrained model, for comparison
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 1100MiB
        offload_dir: offloaded # on a GPU, leave it out to use pinned host memory
    - class_path: examples.memory.PeakMemory
      init_args:
        warm_up: false # library code is small beside this budget
