"""Compares Iris's GPU code and compile time with Triton's. It needs `pip install triton`, and no GPU.

Both compile 1,024-lane f32 kernels, alternately, in processes that are warm and with no cache. Triton's time
for sm_90 includes ptxas. Iris leaves that step to the driver, so the same ptxas is run and added to its time.
Triton is told that every address and the count are multiples of 16; Iris tests that at run time, and checks the
ranks and the lengths as well.

The exit status is 1 if Iris has more memory instructions, lower occupancy, spills or a longer compile.
"""

import argparse
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.dont_write_bytecode = True
os.environ.update(TRITON_ALWAYS_COMPILE="1", TRITON_DEFAULT_FP_FUSION="1")

import triton
from triton.backends.compiler import GPUTarget

import kernels
from machine_code import TILE_BYTES, amd_cost, nvidia_cost, ptxas

KERNELS = ["put", "get", "copy", "put_signal"]
TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
TYPES = {"src": "*fp32", "dst": "*fp32", "count": "i64", "signals": "*i64", "heap_bases": "*i64", "BLOCK": "constexpr"}


def compile_with_triton(name, target, output):
    kernel = getattr(kernels, name)
    signature = {param: TYPES.get(param, "i32") for param in inspect.signature(kernel.fn).parameters}
    aligned = [index for index, ty in enumerate(signature.values()) if ty not in ("i32", "constexpr")]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": TILE_BYTES // 4}, hints)
    start = time.perf_counter()
    compiled = triton.compile(source, target=TARGETS[target])
    seconds = time.perf_counter() - start
    output.write_text(compiled.asm["ptx" if target == "sm_90" else "amdgcn"])
    return seconds


def compile_with_iris(server, name, target, output):
    print(name, target, output, file=server.stdin, flush=True)
    seconds = float(server.stdout.readline())
    if target == "sm_90":
        start = time.perf_counter()
        ptxas(output, output.with_suffix(".cubin"))
        seconds += time.perf_counter() - start
    return seconds


def start_iris(profile):
    command = ["cargo", "build", "--bench", "triton", "--profile", profile, "--message-format", "json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=Path(__file__).parent).splitlines())
    [program] = [m["executable"] for m in messages if m.get("executable") and m["target"]["name"] == "triton"]
    return subprocess.Popen([program, "--serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(server, name, target, folder, rounds):
    """Prints a row for each compiler, and tells whether Iris meets its targets."""
    suffix, read_cost = (".ptx", nvidia_cost) if target == "sm_90" else (".s", amd_cost)
    files = [folder / f"{name}-{target}-{compiler}{suffix}" for compiler in ("iris", "triton")]
    pairs = [
        (compile_with_iris(server, name, target, files[0]), compile_with_triton(name, target, files[1]))
        for _ in range(1 + rounds)
    ]
    times = [statistics.median(column) * 1000 for column in zip(*pairs[1:])]
    ours, theirs = costs = [read_cost(file, signals=name == "put_signal") for file in files]
    for compiler, cost, milliseconds in zip(("Iris", "Triton"), costs, times):
        counts = [cost.instructions, cost.wide, cost.other_memory, cost.scalar_loads, cost.registers, cost.spills]
        print_row(name, target, compiler, *counts, f"{cost.occupancy:.0%}", f"{milliseconds:.1f}")
    return (
        ours.memory_instructions <= theirs.memory_instructions
        and ours.occupancy >= theirs.occupancy
        and ours.spills == 0
        and times[0] < times[1]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=11, choices=range(1, 1000), metavar="N", help="timed compiles")
    parser.add_argument("--profile", default="release", help="the cargo profile that builds Iris")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the assembly here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, start_iris(options.profile) as server:
        os.environ["TRITON_CACHE_DIR"] = scratch
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Triton {triton.__version__}. Counts are one thread's, on the path that a full tile takes.\n")
        columns = ["kernel", "target", "compiler", "instructions", "16-byte accesses", "other accesses"]
        columns += ["scalar loads", "registers", "spills", "occupancy", "compile, ms"]
        print_row(*columns)
        print_row(*["---"] * len(columns))
        cases = [(name, target) for target in TARGETS for name in KERNELS]
        missed = [case for case in cases if not compare(server, *case, folder, options.rounds)]
    if missed:
        sys.exit("\nIris misses a target on " + ", ".join(f"{name} for {target}" for name, target in missed))


if __name__ == "__main__":
    main()
