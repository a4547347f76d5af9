# A DenseNet with batch norm. With ghost groups, the budget changes the slices but not the result.
model:
  class_path: examples.densenet.DenseNet
data:
  class_path: examples.digits.Digits
  init_args:
    batch_size: 288
    side: 16
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
  callbacks:
    - class_path: slicewise.GhostBatchNorm
      init_args:
        size: 16
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 64MiB
    - class_path: examples.memory.PeakMemory
