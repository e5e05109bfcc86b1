"""keel and TRL on the same GRPO steps, one after the other, each in a fresh process.

    python benchmarks/side_by_side.py DATA [--workloads math labels] [--steps 2]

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
    "math": [trl(8), trl(2), trl(8, "bfloat16")],
    "labels": [trl(2), trl(2, "bfloat16", continuous=True)],
}


@dataclass(frozen=True)
class Result:
    """The steps after the first, and the process's peak memory from start to end."""

    steps: list[dict[str, float]]
    gigabytes: float

    def mean(self, key: str) -> float:
        return fmean(step[key] for step in self.steps)


def here(side: Side, workload: Workload) -> Result:
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        steps = side(workload, Path(folder, "run"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(steps[1:], peak / 1e9)


def measure(side: Side, workload: Workload) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(here, side, workload).result()


def compare(name: str, workload: Workload) -> None:
    """keel runs before each peer, and all its runs count, so that both sides meet the machine's slow spells."""
    runs = [(measure(keel_side.run, workload), measure(side, workload)) for _, side in PEERS[name]]
    ours = Result([step for run, _ in runs for step in run.steps], max(run.gigabytes for run, _ in runs))
    peers = {label: result for (label, _), (_, result) in zip(PEERS[name], runs, strict=True)}
    for label, result in ({"keel": ours} | peers).items():
        seconds, sampled, trained = map(result.mean, ("seconds", "sampled", "trained"))
        times = [step["seconds"] for step in result.steps]
        print(
            f"| {name} | {label} | {seconds:.1f} ({min(times):.1f} to {max(times):.1f}) | {result.gigabytes:.1f} "
            f"| {sampled:.0f} | {trained:.0f} | {sampled - trained:.0f} "
            f"| {seconds / ours.mean('seconds'):.1f}x | {ours.gigabytes / result.gigabytes:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, which follow one to warm up")
    options = parser.parse_args()

    print("| Workload | Side | s/step (range) | Peak GB | Sampled | Trained | Skipped | keel's speed | keel's memory |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in options.workloads:
        compare(name, WORKLOADS[name](options.data, options.steps + 1))


if __name__ == "__main__":
    main()
