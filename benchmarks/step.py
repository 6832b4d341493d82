"""Time one training step and one scoring batch of a model on one core, operation by operation.

python benchmarks/step.py model=cnn algorithm=moon batch_size=10
"""

import math
import sys
import time
import timeit

import torch

from fedloom.experiment.federation import Federation, Log
from fedloom.experiment.request import Request


def best(call, repeats=5):
    number = max(1, int(0.01 / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=number, repeat=repeats)) / number


class States(dict):
    put = dict.__setitem__


def profile(program):
    times = [
        (operation, best(call)) for operation, call in program.calls() if not operation.writes()[0].steady
    ]
    total = sum(seconds for _, seconds in times)
    print(f"\n{total * 1e6:9.1f} µs in {len(times)} operations, each timed alone with warm caches")
    for operation, seconds in times:
        if seconds > 0.015 * total:
            shapes = " ".join("x".join(map(str, view.shape)) for view in operation.inputs()[:2])
            speed = ""
            if operation.name == "product":
                flops = (
                    2 * math.prod(operation.a.shape) * math.prod(operation.b.shape[operation.axes.depth :])
                )
                speed = f"{'dot' if operation.axes.dot else 'outer'}, {flops / seconds / 1e9:.0f} GFLOP/s"
            print(f"{seconds * 1e6:9.1f} µs  {operation.name:10} {shapes}  {speed}")


def main():
    torch.set_num_threads(1)
    settings = {"clients": 2, "split": "iid"} | dict(pair.split("=") for pair in sys.argv[1:])
    job = Request.of(settings).job()
    site = job.blueprint.site(torch.device("cpu"), settings.get("engine", "auto"))
    federation = Federation(job, lambda tasks: map(site, tasks), States())
    state = federation.start(Log(0))
    samples, scored = job.data.train.sizes, len(job.data.train.rows) + len(job.data.test.rows)
    for round in range(1, 5):
        started = time.perf_counter()
        state = federation.train(state, Log(round))
        trained = time.perf_counter()
        federation.score(state, Log(round), False)
        step = (trained - started) / sum(-(-samples // job.run.batch_size))
        print(
            f"round {round}: {step * 1e6:.1f} µs a step, "
            f"{(time.perf_counter() - trained) / scored * 1e6:.2f} µs a scored sample"
        )
    print(dict(federation.paths))
    for prepared in getattr(site.runner, "prepared", {}).values():
        if not isinstance(prepared, str):
            profile(prepared[0])


if __name__ == "__main__":
    main()
