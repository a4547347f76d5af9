# A many-to-one RNN on 1,040 weeks of readings, with time on the last axis. The memory limit is real: with
# --stock, the first batch fails to allocate. Linux only.
model:
  class_path: examples.series.Forecaster
data:
  class_path: examples.series.CarbonDioxide
  init_args:
    batch_size: 128
    weeks: 1040
trainer:
  accelerator: cpu
  max_epochs: 10
  check_val_every_n_epoch: 5
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1 # scores the untrained model, for comparison
  callbacks:
    - class_path: slicewise.TruncatedBPTT
      init_args:
        steps: 104
        time_dim: -1
    - class_path: examples.memory.DataLimit
      init_args:
        mebibytes: 128
