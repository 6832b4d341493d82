"""Turn LLVM IR into callable machine code for this CPU, through the cache."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from fedloom.engine.kernels.emit import Target
from fedloom.settings.cache import cached


@functools.cache
def _host(disabled: str) -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    for name in features:
        features[name] &= not name.startswith(tuple(filter(None, disabled.split(","))))
    return llvm.get_host_cpu_name(), features.flatten()


def host() -> tuple[str, str]:
    """The CPU's name and features, less those that start as an entry of FEDLOOM_CPU_DISABLE does."""
    return _host(os.environ.get("FEDLOOM_CPU_DISABLE", ""))


def host_target() -> Target:
    features = host()[1].split(",")
    if "+avx512f" in features:
        return Target(lanes=16, registers=32)
    if "+avx" in features:
        return Target(lanes=8, registers=16)
    return Target(lanes=4, registers=32 if "+neon" in features else 16)


def _machine() -> llvm.TargetMachine:
    cpu, features = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


def _compile(write: Callable[[ir.Module], int], folder: Path) -> None:
    source = ir.Module()
    (folder / "scratch").write_text(str(write(source)))
    machine = _machine()
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    (folder / "code.o").write_bytes(machine.emit_object(module))


@functools.cache
def _emitters() -> bytes:
    """A digest of the code that writes kernels."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


class Library:
    """Compiled functions. They stay valid while this object lives."""

    def __init__(self, description: str, write: Callable[[ir.Module], int]) -> None:
        """`write` fills a module and returns the bytes of scratch that it needs.

        It is called only if the cache has no entry for `description`, which must tell all that it depends on.
        """
        key = hashlib.sha256(repr((description, _emitters(), host(), llvmlite.__version__)).encode())
        folder = cached("kernels", key.hexdigest()[:32], functools.partial(_compile, write))
        code, self.scratch_bytes = folder / "code.o", int((folder / "scratch").read_text())
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.read_bytes()))
        self._engine.finalize_object()

    def function(self, name: str, pointers: int) -> Callable[..., None]:
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers)
        return prototype(self._engine.get_function_address(name))
