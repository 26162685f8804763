"""Builds the CPU kernels. Where that fails, kvrelay installs and runs its reference kernels."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "engine.kernels.cpu._native",
            sources=sorted(glob("engine/kernels/cpu/csrc/*.c")),
            depends=sorted(glob("engine/kernels/cpu/csrc/*.h")),
            # The compiler may not fuse a multiply and an add by itself: where it chose to would
            # depend on the tile's shape, and results would depend on the batch.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fopenmp", "-ffp-contract=off"],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,
        )
    ]
)
