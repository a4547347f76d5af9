# The digits in two processes, with a budget for each. For two GPUs, add --trainer.accelerator=gpu.
model:
  class_path: examples.digits.ConvNet
data:
  class_path: examples.digits.Digits
  init_args:
    batch_size: 360 # in each process
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 15
  check_val_every_n_epoch: 5
  strategy:
    class_path: slicewise.SlicedDDPStrategy
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 64MiB
    - class_path: examples.memory.PeakMemory
