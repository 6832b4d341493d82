import pytest

from fedloom.compiler.cpu import planning
from fedloom.compiler.cpu.kernels.emit import Target
from fedloom.compiler.cpu.kernels.jit import host_target


@pytest.fixture(
    params=["", "avx512", "avx,fma,f16c,vaes,vpclmul"], ids=["host", "other-width", "no-avx"], scope="module"
)
def any_cpu(request):
    """Compile for this CPU, and for it with the wider vector units switched off.

    A CPU that has no AVX-512 to switch off takes its tiles instead, which LLVM splits.
    """
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "avx512" and host_target().lanes < 16:
            patch.setattr(planning, "host_target", lambda: Target(lanes=16, registers=32))
        patch.setenv("FEDLOOM_CPU_DISABLE", request.param)
        yield request.param
