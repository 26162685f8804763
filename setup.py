"""Installs the server's folders inside the `kvrelay` package, and builds their C.

If the C does not compile, kvrelay still installs. It then runs its reference kernels, and issues
UCX's puts from Python.
"""

import runpy
from glob import glob

from setuptools import Extension, find_packages, setup

entry = runpy.run_path("kvrelay/_entry.py")
private = f"kvrelay.{entry['PRIVATE_FOLDER']}"
folders = {"kvrelay": "kvrelay"} | {f"{private}.{name}": name for name in entry["SERVER_PACKAGES"]}

setup(
    package_dir=folders,
    packages=[
        *folders,
        *(f"{top}.{name}" for top, folder in folders.items() for name in find_packages(folder)),
    ],
    # A wheel takes every file under the build folder. In the default one, a checkout that once
    # built an older version may still hold the server's packages at the top level.
    options={"build": {"build_base": "build/server"}},
    ext_modules=[
        Extension(
            f"{private}.engine.kernels.cpu._native",
            sources=sorted(glob("engine/kernels/cpu/csrc/*.c")),
            depends=sorted(glob("engine/kernels/cpu/csrc/**/*.h", recursive=True)),
            # -ffp-contract=off keeps results batch-invariant: otherwise the compiler would fuse
            # multiplies and adds in some tile shapes and not in others.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fopenmp", "-ffp-contract=off"],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,
        ),
        Extension(
            f"{private}.kv_transfer.ucx._native",
            sources=["kv_transfer/ucx/csrc/transfer.c"],
            extra_compile_args=["-O2", "-g0", "-std=gnu11"],
            optional=True,
        ),
    ],
)
