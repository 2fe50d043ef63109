"""Compiles Triton's candidates for the timed benchmarks in benches/gpu, which load and launch them. It needs no GPU.

It writes each kernel's code into a folder, with a manifest.json that benches/gpu/triton.rs describes.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import triton

from baseline import REFUSALS, Problem, Settings, compile_kernel, grid

Candidate = tuple[Problem, Settings]


def ways_to_load(target: str, warps: list[int], stages: list[int]) -> list[Settings]:
    plain = grid(num_warps=warps, num_stages=stages)
    if int(target.removeprefix("sm_")) < 90:
        return plain
    return plain + grid(num_warps=warps, num_stages=stages, TMA=[1])


def candidates(target: str) -> list[Candidate]:
    found = [(Problem("put", "f32", (block,), target), {"num_warps": 4}) for block in (1024, 2048, 4096, 8192)]
    for tile in [(128, 256, 64), (256, 128, 64), (128, 128, 64), (128, 128, 128)]:
        settings = ways_to_load(target, [4, 8] if tile[0] == tile[1] else [8], [3, 4])
        if settings[-1].get("TMA"):
            settings += grid(num_warps=[4], num_stages=[3, 4], TMA=[1], SPECIALIZE=[1])
        problem = Problem("matmul", "bf16", tile, target)
        found += [(problem, each | {"PERSISTENT": is_persistent}) for each in settings for is_persistent in (0, 1)]
    for head in (64, 128):
        for queries, keys in [(128, 128), (128, 64), (64, 64)]:
            problem = Problem("attention", "bf16", (queries, keys, head), target)
            found += [(problem, each) for each in ways_to_load(target, [4, 8] if queries > 64 else [4], [2, 3, 4])]
    return found


def few_candidates(target: str) -> list[Candidate]:
    """One for each way of passing arguments."""
    matmul, loads = Problem("matmul", "bf16", (64, 64, 64), target), ways_to_load(target, [4], [2])
    found = [(Problem("put", "f32", (1024,), target), {"num_warps": 4}), (matmul, loads[0] | {"PERSISTENT": 1})]
    if loads[-1].get("TMA"):
        found.append((Problem("matmul", "bf16", (128, 128, 64), target), loads[-1] | {"SPECIALIZE": 1}))
    for head, settings in [(64, loads[0]), (128, loads[-1])]:
        found.append((Problem("attention", "bf16", (64, 64, head), target), settings))
    # The virtual GPU stands for the driver of CUDA 12.8.
    return [(problem, settings | {"ptx_version": 87}) for problem, settings in found]


def export(folder: Path, form: str, index: int, candidate: Candidate) -> dict[str, Any] | None:
    problem, settings = candidate
    try:
        compiled = compile_kernel(problem, settings)
    except REFUSALS as error:
        print(f"Triton cannot compile {problem} with {settings}: {str(error)[-200:]}", file=sys.stderr)
        return None
    code, metadata, file = compiled.asm[form], compiled.metadata, f"{index}.{form}"
    (folder / file).write_bytes(code.encode() if isinstance(code, str) else code)
    return {
        "kernel": problem.kernel,
        "tile": problem.tile,
        "settings": " ".join(f"{name}={value}" for name, value in settings.items() if value),
        "file": file,
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "scratch_bytes": metadata.global_scratch_size,
        "is_persistent": bool(settings.get("PERSISTENT")),
        "maps": metadata.tensordesc_meta or [],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="such as sm_90")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--virtual-gpu", action="store_true", help="write PTX, and only a few candidates")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = (few_candidates if options.virtual_gpu else candidates)(options.target)
    work = partial(export, options.folder, "ptx" if options.virtual_gpu else "cubin")
    workers = min(len(chosen), len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        kernels = [entry for entry in pool.map(work, range(len(chosen)), chosen) if entry]
    manifest = {"version": triton.__version__, "target": options.target, "kernels": kernels}
    (options.folder / "manifest.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    main()
