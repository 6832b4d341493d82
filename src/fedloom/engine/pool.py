"""Worker processes on this machine, one thread each. They use pipes and files, and open no port."""

import functools
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from typing import Any

import loky
import psutil
import torch

from fedloom.core.tasks import Done, Site, Task
from fedloom.engine.executors import Build, Executor
from fedloom.engine.shipping import LARGE_BYTES, in_files, pack, unpack
from fedloom.settings.errors import FedloomError

Parcel = bytes | Path
MAX_DEATHS = 3  # in a row, with no task finished in between
WINDOW = 4  # tasks in flight per worker
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") | {
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(1 << 60),  # loky would take compiled steps for a leak, and restart
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),  # glibc: reuse model-sized blocks, rather than fault them in anew
    "MALLOC_TRIM_THRESHOLD_": str(1 << 27),
}


class Pool:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._scratch = tempfile.TemporaryDirectory(prefix="fedloom-", ignore_cleanup_errors=True)
        self._job: Path | None = None
        self._start()

    def _start(self) -> None:
        self._processes = loky.ProcessPoolExecutor(
            self.workers, initializer=_begin, initargs=(os.getpid(), self._scratch.name), env=_ENVIRONMENT
        )
        self._processes.submit(int)  # starts every worker

    def serve(self, build: Build) -> Executor:
        if self._job:
            shutil.rmtree(self._job, ignore_errors=True)
        self._job = job = Path(tempfile.mkdtemp(dir=self._scratch.name))
        (job / "job").write_bytes(pickle.dumps((sys.path, pack(build, in_files(job)))))
        return functools.partial(self._map, str(job))

    def _map(self, job: str, tasks: Iterable[Task]) -> Iterator[Done]:
        flying: deque[tuple[Parcel, Future[Parcel]]] = deque()
        for task in tasks:
            packed = _post(job, task)
            flying.append((packed, self._submit(job, packed)))
            if len(flying) >= WINDOW * self.workers:
                yield self._oldest(job, flying)
        while flying:
            yield self._oldest(job, flying)

    def _submit(self, job: str, task: Parcel) -> Future[Parcel]:
        try:
            return self._processes.submit(_work, job, task)
        except BrokenExecutor as error:
            failed: Future[Parcel] = Future()
            failed.set_exception(error)
            return failed

    def _oldest(self, job: str, flying: deque[tuple[Parcel, Future[Parcel]]]) -> Done:
        """A death fails every task in flight. Tasks are pure, so they simply run again."""
        for deaths in range(1, MAX_DEATHS + 1):
            try:
                done = _open(result := flying[0][1].result())
            except BrokenExecutor:
                self._processes.shutdown(kill_workers=True)
                self._start()
                for index, (task, _) in enumerate(list(flying) if deaths < MAX_DEATHS else ()):
                    flying[index] = task, self._submit(job, task)
            else:
                for parcel in (flying.popleft()[0], result):
                    if isinstance(parcel, Path):
                        parcel.unlink()
                return done
        raise FedloomError(
            f"A worker process died {MAX_DEATHS} times in a row. The usual cause is too little memory; a "
            "crash in the model's own code is the other. Resume the run with fewer workers."
        )

    def close(self) -> None:
        self._processes.shutdown(kill_workers=True)
        self._scratch.cleanup()


def _begin(parent: int, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    torch.set_num_threads(1)
    threading.Thread(target=_end_with, args=(parent, scratch), daemon=True).start()


def _end_with(parent: int, scratch: str) -> None:
    try:
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    except psutil.NoSuchProcess:
        pass
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


@functools.lru_cache(maxsize=1)
def _site(job: str) -> Site:
    sys.path[:], build = pickle.loads(Path(job, "job").read_bytes())
    return unpack(build)(torch.device("cpu"))


def _post(job: str, value: Task | Done) -> Parcel:
    """A pipe moves a model several times slower than a file that stays in the system's cache."""
    if len(packed := pack(value)) > LARGE_BYTES:
        path = Path(job, uuid.uuid4().hex)
        try:
            path.write_bytes(packed)
            return path
        except OSError:  # no room
            path.unlink(missing_ok=True)
    return packed


def _open(parcel: Parcel) -> Any:
    return unpack(parcel.read_bytes() if isinstance(parcel, Path) else parcel)


def _work(job: str, task: Parcel) -> Parcel:
    return _post(job, _site(job)(_open(task)))
