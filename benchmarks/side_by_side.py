"""keel and TRL on the same GRPO steps, one after the other, each in a fresh process.

    python benchmarks/side_by_side.py DATA [--workloads math labels] [--steps 3]

DATA holds gsm8k/train.jsonl, banking77/train.csv and banking77/categories.json. Run it on an idle machine.
"""

import argparse
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import keel_side
import trl_side
from workloads import WORKLOADS, Workload

Side = Callable[[Workload, Path], list[dict[str, float]]]


def trl(micro_batch: int, weights: str = "float32", continuous: bool = False) -> tuple[str, Side]:
    label = f"TRL, {weights} weights, micro-batch {micro_batch}" + (", continuous batching" if continuous else "")
    return label, partial(trl_side.run, micro_batch=micro_batch, weights=weights, continuous=continuous)


# TRL's best configurations. With bfloat16 weights it does less than keel, as small updates round to nothing, and its
# continuous batching works only with those.
PEERS = {
    "math": [trl(8), trl(4), trl(2), trl(4, "bfloat16")],
    "labels": [trl(2), trl(2, "bfloat16", continuous=True)],
}


@dataclass(frozen=True)
class Result:
    """Means over the steps after the first, and the process's peak memory from start to end."""

    seconds: float
    sampled: float
    trained: float
    gigabytes: float


def measure(side: Side, workload: Workload) -> Result:
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        steps = side(workload, Path(folder, "run"))[1:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(*(fmean(step[key] for step in steps) for key in ("seconds", "sampled", "trained")), peak / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, which follow one to warm up")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    options = parser.parse_args()

    print("| Workload | Side | s/step | Peak GB | Sampled | Trained | Skipped | keel's speed | keel's memory |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in options.workloads:
        workload, ours = WORKLOADS[name](options.data, options.steps + 1), None
        for label, side in [("keel", keel_side.run), *([] if options.alone else PEERS[name])]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                got = process.submit(measure, side, workload).result()
            ours = ours or got
            print(
                f"| {name} | {label} | {got.seconds:.1f} | {got.gigabytes:.1f} | {got.sampled:.0f} | {got.trained:.0f} "
                f"| {got.sampled - got.trained:.0f} | {got.seconds / ours.seconds:.1f}x "
                f"| {ours.gigabytes / got.gigabytes:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
