"""Runs the benchmarks, and writes their figures to docs/benchmarks.md, or to docs/benchmarks-cuda.md."""

import argparse
import importlib
import sys
import time
import traceback

from benchmarks import CPU_ONLY, CUDA_ONLY, TOPICS, page


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of: {', '.join(TOPICS)} (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, help="torch's threads (default: its own choice, or 1 with --quick)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it all runs; writes nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.topics if name not in TOPICS]:
        parser.error(f"there is no topic {unknown[0]!r}. Choose from: {', '.join(TOPICS)}.")
    if arguments.device != "cpu" and (sized := [name for name in arguments.topics if name in CPU_ONLY]):
        parser.error(f"{sized[0]!r} runs on a CPU alone. Drop --device.")
    if arguments.device == "cpu" and not arguments.quick and (large := set(arguments.topics) & set(CUDA_ONLY)):
        parser.error(f"{large.pop()!r} needs a GPU. Add --device cuda.")
    if arguments.threads is not None and arguments.threads < 1:
        parser.error("--threads must be 1 or more.")
    return arguments


def main() -> int:
    arguments = parse()

    import torch  # slow, so not before --help

    from benchmarks.harness import Setup, call, hardware

    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This build of torch finds no CUDA device. Install one that does, or drop --device cuda.")
    threads = arguments.threads or (1 if arguments.quick else torch.get_num_threads())
    # Batches grow with the card's GiB, rounded up to a power of two.
    scale = 1 if arguments.device == "cpu" else min(128, 1 << (torch.cuda.mem_get_info()[1] >> 30).bit_length())
    setup, path = Setup(arguments.device, threads, arguments.quick, scale), page.PATHS[arguments.device]
    machine = call(setup, hardware, setup)
    print(machine, flush=True)

    unsuited = CUDA_ONLY if setup.device == "cpu" else CPU_ONLY
    topics, failed = arguments.topics or [name for name in TOPICS if name not in unsuited], []
    for number, name in enumerate(topics, 1):
        print(f"\n[{number}/{len(topics)}] {name}", flush=True)
        start = time.monotonic()
        try:
            section = importlib.import_module(f"benchmarks.{name}").run(setup)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        seconds = time.monotonic() - start
        for row in section.rows:
            print(f"  {row.verdict:8} {row.benchmark}: {row.measured}; baseline {row.baseline}; target {row.target}")
        print(*section.tables, f"  {seconds:.0f} s", sep="\n", flush=True)
        if not setup.quick:
            page.update(path, name, section, f"{seconds:.0f} s on {machine}.")

    print("\nThese sizes prove nothing, so nothing was written." if setup.quick else f"\nSee {path}.")
    if failed:
        print(f"Failed, and left as they were on the page: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
