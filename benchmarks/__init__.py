"""Measures slicewise against its targets. Run `python -m benchmarks --help`.

A topic is a module with `run(setup) -> Section`. It only directs: whatever computes runs in a child process.
"""

TOPICS = (
    "losses",
    "routes",
    "recipes",
    "dry",
    "host",
    "fullsize",
    "budget",
    "blocks",
    "head",
    "logits",
    "infonce",
    "tbptt",
    "optimizer",
    "fsdp",
)
CPU_ONLY = ("routes", "recipes", "dry", "fsdp")  # budgets of a few MiB; two ranks, which would need two cards
CUDA_ONLY = ("fullsize",)  # a CPU would take hours
