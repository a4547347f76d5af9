# Supervised contrastive learning on batches of varying size. The loss couples all samples, so the network is
# recomputed slice by slice, and the loss still sees the whole batch.
model:
  class_path: examples.contrastive.Embedder
data:
  class_path: examples.contrastive.VaryingDigits
  init_args:
    smallest: 128
    largest: 512
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
  num_sanity_val_steps: -1 # scores the untrained model, for comparison
  callbacks:
    - class_path: slicewise.MicroBatch
      init_args:
        memory: 64MiB
    - class_path: examples.memory.PeakMemory
