"""Compares one round of the K loop of Iris's bf16 matmul with Triton's. It needs `pip install triton`, and no GPU.

Both have tiles of 128x128x32, 256 threads, the same matrix instruction and masked edges. Triton is told that every
address, size and stride is a multiple of 16 and that offsets fit 32 bits; Iris tests its addresses in every round.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

sys.dont_write_bytecode = True
os.environ.update(TRITON_DEFAULT_FP_FUSION="1")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from machine_code import number

# On sm_90 Triton would use wgmma, which Iris does not have.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "ptx", {"num_warps": 8, "num_stages": 4}),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amdgcn", {"num_warps": 4, "matrix_instr_nonkdim": 16}),
}
KINDS = {
    "matrix": r"HMMA|v_mfma",
    "global loads": r"LDGSTS|buffer_load",
    "shared accesses": r"LDSM|ds_read|ds_write",
    "barriers": r"^BAR|s_barrier",
    "scalar unit": r"^(@\S+ )?U|^s_(?!barrier|waitcnt)",
}


@triton.jit
def matmul(a, b, c, m, n, k, a_stride, b_stride, c_stride):
    rows = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None]
    cols = (tl.program_id(1) * 128 + tl.arange(0, 128))[None, :]
    depth = tl.arange(0, 32)
    a += rows * a_stride + depth[None, :]
    b += depth[:, None] * b_stride + cols
    sums = tl.zeros((128, 128), tl.float32)
    for done in range(0, k, 32):
        from_a = tl.load(a, (rows < m) & (depth[None, :] < k - done), 0.0)
        from_b = tl.load(b, (depth[:, None] < k - done) & (cols < n), 0.0)
        sums = tl.dot(from_a, from_b, sums)
        a += 32
        b += 32 * b_stride
    tl.store(c + rows * c_stride + cols, sums.to(tl.bfloat16), (rows < m) & (cols < n))


def with_triton(target):
    gpu, stage, options = TARGETS[target]
    signature = {name: "*bf16" if name in "abc" else "i32" for name in matmul.arg_names}
    hints = {(index,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (index < 3) for index in range(9)}
    return triton.compile(triton.compiler.ASTSource(matmul, signature, {}, hints), gpu, options).asm[stage]


def machine_code(text, target, folder):
    """The instructions and labels, and the registers of a thread."""
    if target == "gfx942":
        return [line.split(";")[0].strip() for line in text.splitlines()], number(r"\.vgpr_count:\s*(\d+)", text)
    ptx, cubin = folder / "matmul.ptx", folder / "matmul.cubin"
    ptx.write_text(text)
    command = [get_ptxas(80).path, "-v", "-arch", target, ptx, "-o", cubin]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    lines = [re.sub(r"/\*.*?\*/|//.*", "", line).strip(" \t;") for line in sass.splitlines()]
    return lines, number(r"Used (\d+) registers", report)


def one_round(lines):
    """The shortest way from the first matrix instruction back to it."""
    code, labels = [], {}
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith("."):
            code.append(line)

    start = next(at for at, line in enumerate(code) if re.search(KINDS["matrix"], line))
    queue, seen = deque([(start, [])]), set()
    while queue:
        at, path = queue.popleft()
        if at == start and path:
            return path
        if at in seen or at == len(code):
            continue
        seen.add(at)
        line = code[at]
        jump = re.search(r"(?:\bBRA|s_c?branch).*?(\.L\w+)", line)
        if jump:
            queue.append((labels[jump[1]], path + [line]))
        if not (jump or re.search(r"\bEXIT|s_endpgm", line)) or line.startswith(("@", "s_cbranch")):
            queue.append((at + 1, path + [line]))
    raise SystemExit("the matrix instructions are in no loop")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iris", default="target/debug/iris", help="the iris command")
    iris = parser.parse_args().iris

    columns = ["target", "compiler", "instructions", *KINDS, "registers"]
    print(f"Triton {triton.__version__}\n\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRITON_CACHE_DIR"] = scratch
        for target in TARGETS:
            ours = subprocess.check_output([iris, "dump", "matmul", "--dtype", "bf16", "--target", target], text=True)
            for compiler, text in [("Iris", ours), ("Triton", with_triton(target))]:
                lines, registers = machine_code(text, target, Path(scratch))
                path = one_round(lines)
                counts = [sum(bool(re.search(kind, line)) for line in path) for kind in KINDS.values()]
                print("|", " | ".join(map(str, [target, compiler, len(path), *counts, registers])), "|")


if __name__ == "__main__":
    main()
