"""A simulated GPU: a device of type "cuda" for a CPU-only torch, whose memory really runs out.

    python -m pytest -p tests.simulated_gpu.plugin tests/simulated_gpu

It must be loaded before torch, so its tests have a process of their own. docs/gpu.md says what it has and lacks. A
result on it is never a GPU's.
"""
