"""Measures slicewise against its targets. Run `python -m benchmarks --help`.

A topic is a module with `run(setup) -> Section`. It only directs: whatever computes runs in a child process.
"""

TOPICS = (
    "microbatch",
    "budget",
    "losses",
    "host",
    "fullsize",
    "recompute",
    "infonce",
    "ghost",
    "densenet",
    "activations",
    "blocks",
    "tbptt",
    "head",
    "logits",
    "distilgpt2",
    "optimizer",
    "streaming",
    "ddp",
    "fsdp",
    "monitor",
    "recipes",
)
# Budgets of a few MiB; two ranks, which would need two cards.
CPU_ONLY = ("densenet", "recipes", "ddp", "fsdp")
CUDA_ONLY = ("fullsize",)  # a CPU would take hours
