"""Where other C++ extensions find warpnorm."""

from warpnorm._native import PACKAGE

cmake_prefix_path: str = str(PACKAGE / "lib" / "cmake")


def get_include() -> str:
    """Returns the folder that holds ``warpnorm/warpnorm.h``.

    >>> from pathlib import Path
    >>> Path(warpnorm.get_include(), "warpnorm/warpnorm.h").exists()
    True
    """
    return str(PACKAGE / "include")


def get_library_dir() -> str:
    """Returns the folder that holds ``libwarpnorm.so``.

    >>> from pathlib import Path
    >>> Path(warpnorm.get_library_dir(), "libwarpnorm.so").exists()
    True
    """
    return str(PACKAGE / "lib")
