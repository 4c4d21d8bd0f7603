"""Builds the optional C kernels; everything else is declared in pyproject.toml."""

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildExact(build_ext):
    """Forbids fused multiply-add and fast math, which would make the bytes depend on the machine."""

    def build_extension(self, ext):
        msvc = self.compiler.compiler_type == "msvc"
        ext.extra_compile_args = ["/O2", "/fp:precise"] if msvc else ["-O3", "-fno-fast-math", "-ffp-contract=off"]
        super().build_extension(ext)


setup(
    ext_modules=[Extension("vlmconv.quant._native", ["vlmconv/quant/_native.c"], optional=True, py_limited_api=True)],
    cmdclass={"build_ext": BuildExact},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
