"""Finds the settings with which Triton's count is lowest, and keeps them in settings.json.

Triton's *best* is its lowest count with no spill, at least 4 warps and, in a loop, at least 2 stages. A block of fewer
warps cannot use all four schedulers of a multiprocessor, and a loop of one stage waits for each load. Both save
instructions at the cost of time, so the *lowest* count of any setting is shown beside the best.
"""

import json
import sys
from pathlib import Path

import count
import machine_code
from baseline import REDUCTIONS, REFUSALS, TRANSFERS, Problem, Settings, compile_kernel, grid
from machine_code import Code

RECORD = Path(__file__).with_name("settings.json")
MIN_WARPS = 4
SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10, "gfx1100": 64 << 10}


def candidates(problem: Problem) -> list[Settings]:
    if problem.kernel in TRANSFERS:
        return grid(num_warps=[1, 2, 4, 8], WIDE_COUNT=[0, 1])
    if problem.kernel in REDUCTIONS:
        return grid(num_warps=[1, 2, 4, 8])
    if problem.target == "sm_90":
        plain = grid(num_warps=[4, 8], num_stages=[1, 2, 3, 4], TMA=[0, 1])
        # Triton specializes blocks of 4 warps only, and adds the other groups of warps itself.
        return plain + grid(num_warps=[4], num_stages=[2, 3, 4], TMA=[1], SPECIALIZE=[1])
    warps = [2, 4, 8] if problem.kernel == "matmul" else [4, 8]
    if problem.target == "gfx942":
        sides = [problem.mfma] if problem.mfma else [16, 32]
        return grid(num_warps=warps, num_stages=[1, 2, 3], matrix_instr_nonkdim=sides, kpack=[1, 2])
    return grid(num_warps=warps, num_stages=[1, 2, 3, 4] if problem.is_nvidia else [1, 2, 3])


def is_degenerate(settings: Settings) -> bool:
    return settings["num_warps"] < MIN_WARPS or settings.get("num_stages") == 1


def build(problem: Problem, settings: Settings) -> tuple[str, Code]:
    """Triton's assembly, as text and as read."""
    compiled = compile_kernel(problem, settings)
    if compiled.metadata.shared > SHARED_BYTES[problem.target]:
        raise ValueError("it needs more shared memory than the target has")
    text: str = compiled.asm["ptx" if problem.is_nvidia else "amdgcn"]
    return text, machine_code.read(text, compiled.asm.get("cubin"))


def score(problem: Problem, code: Code) -> tuple[int, ...]:
    """The counts that the problem is judged by."""
    if problem.kernel in TRANSFERS:
        return (count.transfer(code, 4 * problem.tile[0]).instructions,)
    if problem.kernel in REDUCTIONS:
        reduction = count.reduction(code)
        return reduction.barriers, reduction.shared_accesses
    loop = count.steady_loop(code, problem.multiply_adds)
    return (loop.instructions,)


def search(problem: Problem) -> dict[str, Settings]:
    results = []
    for settings in candidates(problem):
        try:
            _, code = build(problem, settings)
            counts = score(problem, code)
        except REFUSALS as error:
            print(problem, settings, "is left out:", str(error).strip().splitlines()[-1], file=sys.stderr)
            continue
        print(problem, settings, *counts, "and spills" if code.has_spills else "", file=sys.stderr)
        if not code.has_spills:
            results.append((counts, settings))
    ranked = [settings for _, settings in sorted(results, key=lambda result: result[0])]
    best = next((settings for settings in ranked if not is_degenerate(settings)), None)
    if not ranked:
        raise ValueError(f"Triton cannot compile {problem} without a spill")
    return {"best": best or ranked[0], "lowest": ranked[0]}


def winners(problem: Problem, afresh: bool = False) -> dict[str, Settings]:
    """The settings `best` and `lowest`. It searches only if they are not recorded, or if asked to."""
    record: dict[str, dict[str, Settings]] = json.loads(RECORD.read_text())
    if afresh or str(problem) not in record:
        record[str(problem)] = search(problem)
        lines = [f"  {json.dumps(name)}: {json.dumps(record[name])}" for name in sorted(record)]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return record[str(problem)]
