"""Declares the C extension, which setup.cfg cannot. Without a compiler the NumPy twins are used."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "rlbuffers.native._kernels",
    sources=sorted(glob("rlbuffers/native/*.c")),
    depends=glob("rlbuffers/native/*.h"),
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels])
