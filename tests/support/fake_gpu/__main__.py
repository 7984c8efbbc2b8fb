import ctypes
import runpy
import sys

if __name__ == "__main__":
    library = ctypes.CDLL(sys.argv[1])
    import torch  # noqa: F401

    library.replace_device_guard()
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
