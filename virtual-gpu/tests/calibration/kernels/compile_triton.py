"""Compiles one kernel of triton_kernels.py, with no GPU and no torch.

The first line that it prints has what a block needs: its warps, and its bytes of dynamic shared memory and of scratch
memory. The PTX follows.
"""

import argparse
import os
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import triton_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel")
    parser.add_argument("capability", type=int, help="such as 80 for sm_80")
    parser.add_argument("warps", type=int)
    parser.add_argument(
        "parameters",
        nargs="+",
        help="for each parameter, its type (*fp16, i32) or its constant value; :16 promises a multiple of 16",
    )
    options = parser.parse_args()

    kernel = getattr(triton_kernels, options.kernel)
    signature: dict[str, str] = {}
    constants: dict[str, int] = {}
    hints: dict[tuple[int], list[list[str | int]]] = {}
    for index, (name, text) in enumerate(zip(kernel.arg_names, options.parameters, strict=True)):
        if text.isdigit():
            signature[name], constants[name] = "constexpr", int(text)
            continue
        signature[name], _, multiple = text.partition(":")
        if multiple:
            hints[(index,)] = [["tt.divisibility", int(multiple)]]

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, TRITON_DEFAULT_FP_FUSION="1")
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, hints),
            GPUTarget("cuda", options.capability, 32),
            {"num_warps": options.warps, "num_stages": 3},
        )
        needs = compiled.metadata
        print(needs.num_warps, needs.shared, needs.global_scratch_size)
        print(compiled.asm["ptx"])


if __name__ == "__main__":
    main()
