# Fine-tunes distilgpt2 on padded docstrings, with no full logits and no work on padding. Stock Lightning
# exceeds the budget. The first run downloads the model.
model:
  class_path: examples.language.LanguageModel
  init_args:
    name: &name distilbert/distilgpt2
data:
  class_path: examples.language.Docstrings
  init_args:
    tokenizer: *name
    batch_size: 16
    length: 64
trainer:
  max_epochs: 1
  limit_train_batches: 4
  num_sanity_val_steps: -1 # scores the pretrained model, for comparison
  callbacks:
    - class_path: slicewise.ChunkedCrossEntropy
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 2GiB
        trim_padding: attention_mask
    - class_path: examples.memory.PeakMemory
      init_args:
        warm_up: false # library code is small beside this budget
