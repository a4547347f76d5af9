# Synthesised audio features in a memory-mapped file of 288 MiB, which the first run writes to data/. One batch is
# 128 MiB: the strategy reads it slice by slice, ahead of the computation.
model:
  class_path: examples.audio.GlideNet
data:
  class_path: examples.audio.MappedClips
  init_args:
    clips: 2304
    batch_size: 1024
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
  strategy:
    class_path: slicewise.SlicedStrategy
    init_args:
      prefetch: 1
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 64MiB
    - class_path: examples.memory.PeakMemory
