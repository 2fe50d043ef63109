"""Compiles a CUDA C++ file with NVRTC, from NVIDIA's Python packages, and prints its PTX. It needs no GPU."""

import argparse
import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path


def installed(package: str, path: str) -> str:
    """The place of a file or folder that `package` installed."""
    return str(distribution(package).locate_file(path))


class Program:
    """One translation unit. It lives until the process ends."""

    def __init__(self, source: Path) -> None:
        folder = installed("nvidia-cuda-nvrtc", "nvidia/cu13/lib")
        self.library = ctypes.CDLL(f"{folder}/libnvrtc.so.13")
        self.handle = ctypes.c_void_p()
        self.call("CreateProgram", ctypes.byref(self.handle), source.read_bytes(), bytes(source), 0, None, None)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, f"nvrtc{function}")(*arguments):
            sys.exit(f"nvrtc{function} failed with status {status}")

    def output(self, name: str) -> str:
        """The text that nvrtcGet<name> gives."""
        size = ctypes.c_size_t()
        self.call(f"Get{name}Size", self.handle, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        self.call(f"Get{name}", self.handle, text)
        return text.value.decode()

    def compile(self, options: list[str]) -> str:
        words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if self.library.nvrtcCompileProgram(self.handle, len(options), words):
            sys.exit(self.output("ProgramLog"))
        return self.output("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("capability", help="such as 80 for sm_80, or 90a")
    options = parser.parse_args()

    includes = [
        installed("nvidia-cuda-runtime", "nvidia/cu13/include"),
        installed("nvidia-cuda-cccl", "nvidia/cu13/include/cccl"),
        installed("nvidia-cutlass", "cutlass_library/source/include"),
    ]
    flags = [f"--gpu-architecture=compute_{options.capability}", "--std=c++17", "-default-device", "-DNDEBUG"]
    print(Program(options.source).compile(flags + [f"-I{folder}" for folder in includes]))


if __name__ == "__main__":
    main()
