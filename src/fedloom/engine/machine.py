"""What this machine offers: cores, memory and devices."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import loky
import psutil
import torch

from fedloom.settings.errors import Refused

WORKER_BYTES = 400 << 20  # Python and PyTorch, before any model
MODEL_COPIES = 12  # in a worker: the message, the work, the compiled step, the upload and their pickles


def choose_devices(text: str) -> list[torch.device]:
    """Takes auto, cpu, mps, cuda, cuda:1, or for several GPUs cuda:0,1 and cuda:all."""
    text = text.lower().replace(" ", "")
    if text != "cpu":  # CUDA reads this as it starts; by default, streams would queue for 8 connections
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if text != "cpu" else []
    if text == "auto":
        text = "cuda" if gpus and torch.cuda.is_available() else "cpu"
    names = [
        f"cuda:{part}" if part.isdigit() else "cuda:0" if part == "cuda" else part for part in text.split(",")
    ]
    names = gpus if text == "cuda:all" and gpus else names
    present = ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()]
    if not set(names) <= set(gpus if len(names) > 1 else present):
        raise Refused(f"There is no device {text!r} here. Choose from: auto, {', '.join(present)}.")
    return [torch.device(name) for name in dict.fromkeys(names)]


def free_memory() -> int:
    """Bytes that can still be taken, within the limit of a container."""
    free = psutil.virtual_memory().available
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", file).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def affordable_workers(model_bytes: int) -> int:
    """One per core, or as many as fit in memory."""
    return max(1, min(loky.cpu_count(), free_memory() // (WORKER_BYTES + MODEL_COPIES * model_bytes)))


def describe(device: torch.device) -> dict[str, Any]:
    gpu = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return {"system": platform.system(), "cpu": cpu, "cores": loky.cpu_count(), **gpu}


def keep_freed_memory(keep: bool) -> None:
    """glibc hands large blocks back to the system at once, and getting one anew takes ten times as long as
    filling it. Rounds free and need model-sized blocks all the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0 if keep else 1 << 16)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1 if keep else 1 << 26)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at the most that glibc would raise it to
        libc.malloc_trim(0)
