"""Time a sweep of 12 short runs beside 12 commands, and a report on 100 runs of 2,000 rounds.

python benchmarks/studies.py [a folder to keep the results in]
"""

import csv
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from memory import watch

ALGORITHMS, SEEDS, SHORT = ("fedavg", "fedprox", "fedper", "local"), "012", ("--model", "dnn", "--rounds", 5)


def lengthened(source, target, lr, seed):
    """A copy of a run with other settings, and 2,000 made-up rows of metrics."""
    shutil.copytree(
        source, target, ignore=shutil.ignore_patterns("checkpoint", "*.safetensors", "report.html")
    )
    config = (source / "config.toml").read_text()
    (target / "config.toml").write_text(
        config.replace("lr = 0.005", f"lr = {lr}").replace("seed = 0", f"seed = {seed}")
    )
    *_, last = csv.DictReader((source / "metrics.csv").read_text().splitlines())
    curve = 0.9 - 0.8 / (1 + lr * np.arange(2001)) + np.random.default_rng(seed).normal(0, 0.005, 2001)
    with (target / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, last)
        writer.writeheader()
        writer.writerows(
            last | {"round": i, "test_accuracy": y, "train_loss": 2 - 2 * y} for i, y in enumerate(curve)
        )


def main(folder):
    apart = [
        watch("run", *SHORT, "--algorithm", name, "--seed", seed, "--out", folder / f"{name}-{seed}")[0]
        for name in ALGORITHMS
        for seed in SEEDS
    ]
    axes = ("--algorithm", ",".join(ALGORITHMS), "--seed", ",".join(SEEDS))
    print(
        f"12 commands: {sum(apart):.1f} s; one sweep: "
        f"{watch('sweep', *SHORT, *axes, '--out', folder / 'sweep')[0]:.1f} s"
    )
    for number in range(100):
        lengthened(folder / "fedavg-0", folder / f"long/{number}", (1 + number // 5) / 1000, number % 5)
    seconds, _ = watch("report", folder / "long", "--out", folder / "long.html")
    print(f"report: {seconds:.1f} s, {(folder / 'long.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
