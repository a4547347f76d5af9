# A convolutional network on handwritten digits. The whole batch needs more than five times the budget.
model:
  class_path: examples.digits.ConvNet
  init_args:
    width: 48
data:
  class_path: examples.digits.Digits
  init_args:
    batch_size: 719
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 86MiB
    - class_path: examples.memory.PeakMemory
