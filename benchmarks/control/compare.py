"""keel beside Stable-Baselines3, SBX and RLtools at equal settings, each in fresh processes.

    python benchmarks/control/compare.py speed       steps per second, once warm
    python benchmarks/control/compare.py solved      seconds for a whole process that trains and evaluates
    python benchmarks/control/compare.py learning    scores and curves over seeds

Run the first two on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from scipy.stats import ttest_ind

from tasks import TASKS

LEARNING = {"sac-small": ("sbx", 10), "ppo-large": ("sb3", 3), "sac-large": ("sbx", 3)}
POINTS = 5


def run(job: str, side: str, task: str, seed: int = 0, **environment: str) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("sides.py")), job, side, task, str(seed)]
    start = time.perf_counter()
    with TemporaryDirectory() as folder:
        ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, cwd=folder)
    if ended.returncode:
        sys.exit(f"{side} failed on {task}:\n{ended.stderr}")
    return json.loads(ended.stdout.splitlines()[-1]) | {"seconds": time.perf_counter() - start}


def threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(count), "MKL_NUM_THREADS": str(count)}


def speed(options: argparse.Namespace) -> None:
    """The sides take turns, so that each meets the machine's slow spells. A peer counts at its best thread count."""
    print("| Workload | Side | Steps/s (range) | keel's speed |\n|---|---|--:|--:|")
    for task in options.tasks or TASKS:
        choices = [("keel", {}), ("keel uncompiled", {}), ("sbx", {})]
        choices += [(p, threads(n)) for p in TASKS[task].peers if p != "sbx" for n in {1, os.cpu_count() or 1}]
        rounds = [[run("speed", side, task, **how)["speed"] for side, how in choices] for _ in range(options.rounds)]
        best: dict[str, tuple[float, ...]] = {}
        for (side, _), speeds in zip(choices, zip(*rounds, strict=True), strict=True):
            best[side] = max(best.get(side, speeds), speeds, key=median)
        for side, speeds in best.items():
            spread, ratio = f"{min(speeds):,.0f} to {max(speeds):,.0f}", median(best["keel"]) / median(speeds)
            print(f"| {task} | {side} | {median(speeds):,.0f} ({spread}) | {ratio:.1f}x |", flush=True)


def solved(options: argparse.Namespace) -> None:
    """The first run has empty caches, and so compiles. The second finds them filled."""
    print("| Workload | Side | First run, s | Later runs, s | Scores |\n|---|---|--:|--:|--:|")
    for task in options.tasks or ("sac-small", "ppo-small"):
        for side in ("keel", *TASKS[task].peers):
            with TemporaryDirectory() as caches:
                how = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME"), caches) | ({} if side == "keel" else threads(1))
                first, later = (run("learn", side, task, seed, **how) for seed in (0, 1))
            scores = f"{first['score']:.0f}, {later['score']:.0f}"
            print(f"| {task} | {side} | {first['seconds']:.1f} | {later['seconds']:.1f} | {scores} |", flush=True)


def learning(options: argparse.Namespace) -> None:
    """Each run's result is kept in `--out`, and is not made again."""
    options.out.mkdir(parents=True, exist_ok=True)
    print("| Workload | Side | Training return, by fifth of the run | Final scores |\n|---|---|---|---|")
    for task in options.tasks or LEARNING:
        (peer, seeds), scores = LEARNING[task], {}
        for side in ("keel", peer):
            files = [options.out / f"{task}-{side}-{seed}.json" for seed in range(seeds)]
            for seed, file in enumerate(files):
                if not file.exists():
                    file.write_text(json.dumps(run("learn", side, task, seed)))
            results = [json.loads(file.read_text()) for file in files]
            scores[side] = [result["score"] for result in results]
            points = [point for result in results for point in result["curve"]]
            bins = [[r for step, r in points if (step - 1) * POINTS // TASKS[task].steps == k] for k in range(POINTS)]
            curve, final = (", ".join(f"{x:.0f}" for x in xs) for xs in (map(fmean, bins), scores[side]))
            print(f"| {task} | {side} | {curve} | {final} |", flush=True)
        low, high = ttest_ind(scores["keel"], scores[peer], equal_var=False).confidence_interval()
        gap = fmean(scores["keel"]) - fmean(scores[peer])
        print(f"| {task} | difference | | {gap:+.1f} (Welch's 95% interval {low:+.1f} to {high:+.1f}) |")


def main() -> None:
    jobs = {job.__name__: job for job in (speed, solved, learning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
