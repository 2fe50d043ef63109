"""Compiles Triton's kernels for a target that the machine need not have."""

import itertools
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

import kernels

# Triton's options in lower case, and the kernels' own switches in upper case.
Settings = dict[str, int]

TRANSFERS = ("put", "get", "copy", "put_signal")
REDUCTIONS = ("softmax", "rms_norm")
# What each number of a tile is called in a kernel.
TILE_NAMES = {name: ["BLOCK"] for name in TRANSFERS} | {name: ["R", "C"] for name in REDUCTIONS}
TILE_NAMES |= {"matmul": ["M", "N", "K"], "attention": ["M", "N", "D"]}
# The parameters that are matrices, each with the sides of its tiles.
MATRICES = {
    "matmul": {"a": "MK", "b": "KN", "out": "MN"},
    "attention": {"q": "MD", "k": "ND", "v": "ND", "out": "MD"},
}
DATA = ("src", "dst", "x", "weight", "out")
# What settings that do not suit a kernel raise.
REFUSALS = (RuntimeError, ValueError, triton.TritonError)
RANKS = ("rank", "source", "peer")


@dataclass(frozen=True)
class Problem:
    """What both compilers must compile. Only their settings may differ."""

    kernel: str
    element: str
    tile: tuple[int, ...]
    target: str
    # The side of the MFMA instruction that Triton must use, or 0 if it may choose.
    mfma: int = 0

    def __str__(self) -> str:
        name = f"{self.kernel}-{self.element}-{'x'.join(map(str, self.tile))}-{self.target}"
        return f"{name}-mfma{self.mfma}" if self.mfma else name

    @property
    def is_nvidia(self) -> bool:
        return self.target.startswith("sm_")

    @property
    def multiply_adds(self) -> int:
        """Those of one round of a product's loop. A round of attention has two products."""
        m, n, k = self.tile
        return m * n * k * (2 if self.kernel == "attention" else 1)


def grid(**choices: list[int]) -> list[Settings]:
    """Every combination of the choices."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def gpu(target: str) -> Any:
    if target.startswith("sm_"):
        return GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)


def parameter_type(problem: Problem, settings: Settings, name: str) -> str:
    element = problem.element.replace("f32", "fp32")
    if sides := MATRICES.get(problem.kernel, {}).get(name):
        rows, cols = (problem.tile[TILE_NAMES[problem.kernel].index(side)] for side in sides)
        is_described = settings.get("TMA") and not settings.get("SPECIALIZE")
        return f"tensordesc<{element}[{rows}, {cols}]>" if is_described else f"*{element}"
    if name in ("signals", "heap_bases"):
        return "*i64"
    if name == "count" and settings.get("WIDE_COUNT"):
        return "i64"
    return f"*{element}" if name in DATA else "constexpr" if name.isupper() else "i32"


def compile_kernel(problem: Problem, settings: Settings) -> Any:
    """Compiles as Triton's launcher does if all addresses and sizes are multiples of 16, and buffers are under 2 GiB."""
    kernel = getattr(kernels, problem.kernel)
    signature = {name: parameter_type(problem, settings, name) for name in kernel.arg_names}
    values = dict(zip(TILE_NAMES[problem.kernel], problem.tile, strict=True))
    constants = {name: values.get(name, bool(settings.get(name))) for name in signature if name.isupper()}
    hints = {}
    for index, (name, kind) in enumerate(signature.items()):
        if kind.startswith(("*", "i")) and name not in RANKS:
            is_small = kind.startswith("*") and not problem.is_nvidia and not settings.get("WIDE_COUNT")
            hints[(index,)] = [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * is_small
    options = {name: value for name, value in settings.items() if name.islower()} | {"enable_fp_fusion": True}
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants, hints), gpu(problem.target), options)
