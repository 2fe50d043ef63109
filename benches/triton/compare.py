"""Compares Iris's GPU code and compile times with Triton's. It needs `pip install triton`, and no GPU.

Both compilers get the same tile, and Triton gets the settings that search.py found best. A count is for one block: the
instructions of each of its warps, added up. The exit status is 1 if Iris misses a target, like for like.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import triton

import count
import machine_code
import search
from baseline import REDUCTIONS, TILE_NAMES, TRANSFERS, Problem, Settings, compile_kernel
from machine_code import Code

DATA_CENTRE = ["sm_90", "gfx942"]
# A larger MFMA does the same work in fewer instructions, which each take longer. So the matmul's target, which is for
# the same matrix instructions, holds Triton to Iris's shape. A second row lets Triton choose.
SAME_SHAPE, ANY_SHAPE = ", same MFMA", ", any MFMA"


@dataclass
class Pair:
    """One problem, compiled by both."""

    problem: Problem
    iris: Code
    triton: Code
    settings: Settings
    # What Triton's count falls to if any setting is allowed, for the table.
    lowest: str

    def registers(self) -> str:
        return ", ".join(f"{code.registers}{' (spills)' * code.has_spills}" for code in (self.iris, self.triton))

    def warps(self) -> str:
        return f"{self.iris.warps}, {self.triton.warps}"


# The cells of a table's row by their columns, and whether the target is met.
Row = tuple[dict[str, object], bool]


class Compilers:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.searched: set[Problem] = set()
        self.staging_seconds: dict[tuple[str, str], float] = {}
        program = options.server or build_server(options.profile)
        self.server = subprocess.Popen([program, "--serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask_iris(self, name: str, target: str) -> tuple[Problem, dict[str, Any]]:
        """The problem that Iris's kernel poses, and the `Reply` of main.rs."""
        assert self.server.stdout
        print(name, target, file=self.server.stdin, flush=True)
        reply = json.loads(self.server.stdout.readline() or sys.exit(f"Iris cannot compile {name} for {target}"))
        # A kernel is staged at its first request, for whichever target, and a cold compile always includes that.
        key = (name, json.dumps(reply["generics"]))
        reply["staging_seconds"] = self.staging_seconds.setdefault(key, reply["staging_seconds"])
        kernel, generics = name.split("-")[0], reply["generics"]
        tile = name.split("-")[2].split("x") if kernel in REDUCTIONS else [generics[n] for n in TILE_NAMES[kernel]]
        element = generics.get("T", "bf16" if kernel == "attention" else "f32")
        return Problem(kernel, element, tuple(map(int, tile)), target), reply

    def winners(self, problem: Problem) -> dict[str, Settings]:
        afresh = self.options.search and problem not in self.searched
        self.searched.add(problem)
        return search.winners(problem, afresh)

    def pair(self, name: str, target: str) -> Pair:
        problem, reply = self.ask_iris(name, target.split(",")[0])
        ours = machine_code.read(reply["variants"][-1])
        if target.endswith(SAME_SHAPE):
            problem = replace(problem, mfma=int(machine_code.find(r"v_mfma_f32_(\d+)x", reply["variants"][-1])))
        winners = self.winners(problem)
        # If Iris itself uses a block that the search calls too small, Triton may too.
        settings = winners["lowest" if ours.warps < search.MIN_WARPS else "best"]
        text, theirs = search.build(problem, settings)
        if folder := self.options.keep:
            suffix = "ptx" if problem.is_nvidia else "s"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"iris-{name}-{problem.target}.{suffix}").write_text(reply["variants"][-1])
            (folder / f"triton-{problem}.{suffix}").write_text(text)
        lowest = "the same"
        if winners["lowest"] != settings:
            counts = search.score(problem, search.build(problem, winners["lowest"])[1])
            lowest = f"{' and '.join(map(str, counts))}, with {describe(winners['lowest'])}"
        return Pair(problem, ours, theirs, settings, lowest)


def build_server(profile: str) -> str:
    command = ["cargo", "build", "--bench", "triton", "--profile", profile, "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=Path(__file__).parent).splitlines())
    [program] = [m["executable"] for m in messages if m.get("executable") and m["target"]["name"] == "triton"]
    return str(program)


def describe(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items() if value)


def with_settings(pair: Pair, cells: dict[str, object]) -> dict[str, object]:
    common = {"Warps": pair.warps(), "Registers": pair.registers(), "Triton's settings": describe(pair.settings)}
    return {"Tile": "×".join(map(str, pair.problem.tile)), **cells, **common, "Triton's lowest": pair.lowest}


def transfers(compilers: Compilers, name: str, target: str) -> Row:
    """Transfers of f32: at most Triton's instructions on a full tile, and no more registers than full occupancy allows."""
    pair = compilers.pair(name, target)
    ours, theirs = (count.transfer(code, 4 * pair.problem.tile[0]) for code in (pair.iris, pair.triton))
    cells: dict[str, object] = {
        "Instructions": f"{ours.instructions}, {theirs.instructions}",
        "In the busiest warp": f"{len(ours.first_warp)}, {len(theirs.first_warp)}",
    }
    is_met = ours.instructions <= theirs.instructions and pair.iris.has_full_occupancy and not pair.iris.has_spills
    return with_settings(pair, cells), is_met


def loops(pair: Pair) -> tuple[count.Loop, count.Loop, dict[str, object]]:
    ours, theirs = both = [count.steady_loop(code, pair.problem.multiply_adds) for code in (pair.iris, pair.triton)]
    cells: dict[str, object] = {
        "Instructions": f"{ours.instructions}, {theirs.instructions}",
        "Ratio": f"{ours.instructions / theirs.instructions:.2f}",
        "Each warp × warps + producer": ", ".join(str(loop) for loop in both),
        "Matrix instructions": ", ".join(f"{loop.total(count.MATRIX)} {loop.matrix_instruction}" for loop in both),
    }
    return ours, theirs, with_settings(pair, cells)


def matmul(compilers: Compilers, name: str, target: str) -> Row:
    """One round of the bf16 matmul's loop: the same matrix instructions, at most 1.1 times Triton's total, no spill."""
    pair = compilers.pair(name, target)
    ours, theirs, cells = loops(pair)
    # A larger shape of the same instruction does the same work in fewer.
    is_same = ours.matrix_instruction == theirs.matrix_instruction
    is_same &= ours.total(count.MATRIX) <= theirs.total(count.MATRIX)
    return cells, is_same and ours.instructions <= 1.1 * theirs.instructions and not pair.iris.has_spills


def reductions(compilers: Compilers, name: str, target: str) -> Row:
    """Softmax and RMSNorm of rows: no more barriers or shared accesses than Triton."""
    pair = compilers.pair(name, target)
    ours, theirs = count.reduction(pair.iris), count.reduction(pair.triton)
    cells: dict[str, object] = {
        "Barriers": f"{ours.barriers}, {theirs.barriers}",
        "Shared accesses": f"{ours.shared_accesses}, {theirs.shared_accesses}",
        "Shuffles": f"{ours.shuffles}, {theirs.shuffles}",
    }
    is_met = ours.barriers <= theirs.barriers and ours.shared_accesses <= theirs.shared_accesses
    return with_settings(pair, cells), is_met


def attention(compilers: Compilers, name: str, target: str) -> Row:
    """One round of causal attention's loop: at most 1.2 times Triton's instructions, no spill.
    Triton's exponential is the GPU's approximate one, so only the rows with approx_exp2 are like for like."""
    pair = compilers.pair(name, target)
    ours, theirs, cells = loops(pair)
    return cells, ours.instructions <= 1.2 * theirs.instructions and not pair.iris.has_spills


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def compiles(compilers: Compilers, name: str, target: str) -> Row:
    """A cold compile, in a warm process: faster than Triton's.
    Both include the front end, and ptxas for NVIDIA. Iris compiles all variants of the kernel."""
    samples = []
    for _ in range(1 + compilers.options.rounds):
        problem, reply = compilers.ask_iris(name, target)
        iris = reply["staging_seconds"] + reply["compile_seconds"]
        if problem.is_nvidia:
            iris += sum(seconds_of(machine_code.assemble, ptx) for ptx in reply["variants"])
        settings = compilers.winners(problem)["best"]
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            samples.append((iris, seconds_of(compile_kernel, problem, settings)))
    ours, theirs = (1000 * statistics.median(column) for column in zip(*samples[1:], strict=True))
    return {"Milliseconds": f"{ours:.0f}, {theirs:.0f}", "Ratio": f"{ours / theirs:.2f}"}, ours < theirs


def names(*parts: list[str]) -> list[str]:
    return ["-".join(name) for name in itertools.product(*parts)]


def cases(kernels: list[str], targets: list[str]) -> list[tuple[str, str]]:
    return [(kernel, target) for target in targets for kernel in kernels]


OTHERS = ["softmax-bf16-1x4096", "rms_norm-bf16-1x4096", *names(["attention"], ["64", "128"], ["approx_exp2"])]
Table = Callable[[Compilers, str, str], Row]
TABLES: dict[Table, list[tuple[str, str]]] = {
    transfers: cases([*TRANSFERS], DATA_CENTRE),
    matmul: cases(["matmul"], ["sm_80", "sm_90", "gfx942" + SAME_SHAPE, "gfx942" + ANY_SHAPE, "gfx1100"]),
    reductions: cases(names([*REDUCTIONS], ["f32", "bf16"], ["1x1024", "1x4096", "32x128"]), DATA_CENTRE),
    attention: cases(names(["attention"], ["64", "128"], ["approx_exp2", "exp"]), DATA_CENTRE),
    compiles: cases([*TRANSFERS, *OTHERS], DATA_CENTRE) + cases(["matmul"], ["sm_80", *DATA_CENTRE, "gfx1100"]),
}


def print_table(compilers: Compilers, table: Table) -> Iterator[str]:
    """Prints a table in Markdown, and yields the rows whose target is missed."""
    print("", *map(str.strip, str(table.__doc__).splitlines()), "", sep="\n")
    for index, (name, target) in enumerate(TABLES[table]):
        cells, is_met = table(compilers, name, target)
        # These rows set Iris beside different instructions of Triton's.
        is_binding = not (target.endswith(ANY_SHAPE) or name.endswith("-exp"))
        verdict = "met" if is_met else "**missed**" if is_binding else "missed; not like for like"
        cells = {"Kernel": name, "Target": target, "Verdict": verdict, **cells}
        for row in [list(cells), ["---"] * len(cells)] * (index == 0) + [list(map(str, cells.values()))]:
            print("|", " | ".join(row), "|", flush=True)
        if is_binding and not is_met:
            yield f"{table.__name__}: {name} on {target}"


def main() -> None:
    tables = {table.__name__: table for table in TABLES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables, help="the tables to print")
    parser.add_argument("--search", action="store_true", help="search for Triton's best settings again")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 1000), metavar="N", help="timed compiles")
    parser.add_argument("--profile", default="release", help="the cargo profile that builds Iris")
    parser.add_argument("--server", metavar="FILE", help="a build of main.rs, to use in place of running cargo")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the assembly here")
    options = parser.parse_args()

    compilers = Compilers(options)
    with tempfile.TemporaryDirectory() as cache, compilers.server:
        os.environ.setdefault("TRITON_CACHE_DIR", cache)
        print(f"Each pair of figures is Iris's, then that of Triton {triton.__version__}.")
        missed = [row for name in options.only for row in print_table(compilers, tables[name])]
    if missed:
        sys.exit("\n  ".join(["\nMissed:", *missed]))
    print("\nEvery like-for-like row is met.")


if __name__ == "__main__":
    main()
