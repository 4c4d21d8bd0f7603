"""Builds the optional C kernels; everything else is declared in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

#: One wheel serves every Python from 3.11 on, except the free-threaded ones, which have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildExact(build_ext):
    """Forbids fused multiply-add and fast math, which would make the bytes depend on the machine."""

    def build_extension(self, ext):
        msvc = self.compiler.compiler_type == "msvc"
        ext.extra_compile_args = ["/O2", "/fp:precise"] if msvc else ["-O3", "-fno-fast-math", "-ffp-contract=off"]
        super().build_extension(ext)


kernels = Extension(
    "vlmconv.quant._native",
    ["vlmconv/quant/_native.c"],
    optional=True,
    py_limited_api=STABLE_ABI,
    define_macros=[("Py_LIMITED_API", "0x030B0000") if STABLE_ABI else ("Py_GIL_DISABLED", "1")],
)
setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildExact},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
