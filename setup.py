"""The C extensions. Where one does not compile, the install goes on without it."""

import sys

from setuptools import Extension, setup

# A fused multiply-add would round differently from Pillow.
FLAGS = ["/O2", "/fp:precise"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]


def extension(name, *libraries):
    return Extension(
        f"aprefetch._image.{name}",
        [f"aprefetch/_image/{name}.c"],
        libraries=list(libraries),
        extra_compile_args=FLAGS,
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[extension("_pixels"), extension("_jpeg", "jpeg")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
