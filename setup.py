"""Builds the optional C kernels; everything else is declared in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

#: One wheel serves every Python from 3.11 on, except the free-threaded ones, which have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
#: Without traps and errno, which change no value, GCC vectorizes loops that compare and round floats.
FLAGS = ["-O3", "-fno-fast-math", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-fvisibility=hidden"]


class BuildExact(build_ext):
    """Forbids fused multiply-add and fast math, which would make the bytes depend on the machine."""

    def build_extension(self, ext):
        msvc = self.compiler.compiler_type == "msvc"
        ext.extra_compile_args = ["/O2", "/fp:precise"] if msvc else FLAGS
        super().build_extension(ext)


kernels = Extension(
    "vlmconv.mmproj._native",
    sorted(glob("vlmconv/mmproj/_kernels/*.c")),
    depends=sorted(glob("vlmconv/mmproj/_kernels/*.h")),
    optional=True,
    py_limited_api=STABLE_ABI,
    define_macros=[("Py_LIMITED_API", "0x030B0000") if STABLE_ABI else ("Py_GIL_DISABLED", "1")],
)
setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildExact},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
