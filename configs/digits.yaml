# A convolutional network on handwritten digits. The whole batch needs more than five times the budget.
model:
  class_path: examples.digits.ConvNet
data:
  class_path: examples.digits.Digits
  init_args:
    batch_size: 719
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 5
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 56MiB
    - class_path: examples.memory.PeakMemory
