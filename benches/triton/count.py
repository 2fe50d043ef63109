"""Counts the instructions of one kernel, given its PTX or AMD assembly, as `compare.py` does.

A count is for one block: the instructions of each of its warps, added up.
"""

import argparse
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path as File

import machine_code
from machine_code import Code, find
from paths import Graph, Path, count

MATRIX = r"\bHG?MMA\.|^v_mfma|^v_wmma"
WIDE_LOAD = r"\bLDG(STS)?\.\S*128|^(global|buffer)_load_(dwordx4|b128)"
WIDE_STORE = r"\bSTG\.\S*128|^(global|buffer)_store_(dwordx4|b128)"
# On gfx942 a load straight to LDS has only 4 bytes, and Triton transposes a factor with loads of 8.
FACTOR_LOAD = WIDE_LOAD + r"|^global_load_lds|^buffer_load.* lds|^(global|buffer)_load_(dwordx2|b64)"
GLOBAL_LOAD = r"\bLDG|^(global|buffer)_load"
# One thread issues these for its whole block.
BULK_COPY = r"\b(UTMALDG|UBLKCP)"
SIGNAL = r"\b(REDG?|ATOMG)\.E\.ADD|^global_atomic_add"
BARRIER = r"\bBAR\.|^s_barrier"
# AMD's ds_bpermute and ds_swizzle use the wiring of LDS, but not its memory.
SHUFFLE = r"\b(SHFL|C?REDUX)\b|^ds_(b?permute|swizzle)|^v_(permlane|readlane)|_dpp\b|\b(row_\w+|quad_perm):"
SHARED = r"\b(LDSM?|STSM?|ATOMS)\b|^ds_(?!b?permute|swizzle)"


@dataclass
class Transfer:
    """The path of a full tile."""

    # That of the warp which signals, and that of each other warp.
    first_warp: Path
    other_warp: Path
    warps: int

    @property
    def instructions(self) -> int:
        return len(self.first_warp) + (self.warps - 1) * len(self.other_warp)


def transfer(code: Code, tile_bytes: int) -> Transfer:
    graph = Graph(code)
    if count(code.instructions, BULK_COPY):
        # The code does not show which way the other warps go, so they are charged as much as the first.
        path = graph.whole([BULK_COPY, SIGNAL])
        return Transfer(path, path, code.warps)
    share = tile_bytes // 16 // code.threads
    if not share:
        raise ValueError("the tile has less than 16 bytes for each thread")
    moves = {WIDE_LOAD: share, WIDE_STORE: share}
    signals = min(1, count(code.instructions, SIGNAL))
    return Transfer(graph.shortest(moves | {SIGNAL: signals}), graph.shortest(moves), code.warps)


@dataclass
class Reduction:
    """The path with the most barriers and shared accesses."""

    path: Path
    warps: int

    @property
    def barriers(self) -> int:
        """All warps pass a barrier together, so it counts once."""
        return count(self.path, BARRIER)

    @property
    def shared_accesses(self) -> int:
        return count(self.path, SHARED) * self.warps

    @property
    def shuffles(self) -> int:
        return count(self.path, SHUFFLE) * self.warps


def reduction(code: Code) -> Reduction:
    return Reduction(Graph(code).whole([BARRIER, SHARED, SHUFFLE]), code.warps)


@dataclass
class Loop:
    """One round of a loop that multiplies tiles."""

    consumer: Path
    # How many times a block runs that path for one tile: its warps, divided by how often the loop is unrolled.
    passes: float
    # What one warp runs on top of that to issue bulk copies, which is a whole round of its loop if it is a producer.
    producer: int

    @property
    def instructions(self) -> int:
        return round(len(self.consumer) * self.passes) + self.producer

    def __str__(self) -> str:
        return f"{len(self.consumer)} × {self.passes:g} + {self.producer}"

    def total(self, pattern: str) -> int:
        return round(count(self.consumer, pattern) * self.passes)

    @property
    def matrix_instruction(self) -> str:
        return find(f"({MATRIX})", "\n".join(line for line in self.consumer if re.search(MATRIX, line))).rstrip(".")


def multiply_adds(path: Path) -> int:
    """Those of one warp. Four warps share a wgmma."""
    total = 0
    for line in filter(re.compile(MATRIX).search, path):
        # SASS writes m16n8k16 as 16816.
        shape = "16x8x16" if "HMMA.16816" in line else find(r"(\d+x\d+x\d+)", line)
        total += math.prod(map(int, shape.split("x"))) // (4 if "HGMMA" in line else 1)
    return total


def product_loops(code: Code, tile_multiply_adds: int) -> list[Loop]:
    """The loops that multiply while factors are being loaded, either by the loop itself or by a producer's loop."""
    graph = Graph(code)
    rounds = {loop: graph.round(loop, [MATRIX, FACTOR_LOAD, BULK_COPY]) for loop in graph.loops()}
    producers = [len(path) for path in rounds.values() if count(path, BULK_COPY) and not count(path, MATRIX)]
    found = []
    for loop, issuer in rounds.items():
        loads = count(issuer, f"{GLOBAL_LOAD}|{BULK_COPY}")
        if count(issuer, MATRIX) and (loads or producers):
            consumer = graph.round(loop, [MATRIX, FACTOR_LOAD])
            extra = len(issuer) - len(consumer) if loads else min(producers)
            found.append(Loop(consumer, tile_multiply_adds / multiply_adds(consumer), extra))
    return found


def steady_loop(code: Code, tile_multiply_adds: int) -> Loop:
    """The loop for whole tiles. Any other does the same work and more: it masks an edge, or attention's diagonal."""
    loops = product_loops(code, tile_multiply_adds)
    if not loops:
        raise ValueError("no loop has both matrix instructions and loads")
    return min(loops, key=lambda loop: loop.instructions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=File, help="what `iris dump` printed")
    kinds = parser.add_mutually_exclusive_group(required=True)
    kinds.add_argument("--transfer", type=int, metavar="BYTES", help="a transfer with tiles of this size")
    kinds.add_argument("--reduction", action="store_true", help="softmax or RMSNorm")
    kinds.add_argument("--matmul", type=int, nargs=3, metavar=("M", "N", "K"), help="a matmul with these tiles")
    kinds.add_argument("--attention", type=int, nargs=3, metavar=("M", "N", "D"), help="queries, keys and head size")
    parser.add_argument("--list", action="store_true", help="print the instructions that are counted")
    options = parser.parse_args()

    code = machine_code.read(options.file.read_text())
    print(f"{code.warps} warps, {code.registers} registers, {'SPILLS' if code.has_spills else 'no spill'}")
    if options.transfer:
        moved = transfer(code, options.transfer)
        path = moved.first_warp
        print(f"{moved.instructions} instructions: {len(path)} in one warp, {len(moved.other_warp)} in each other")
    elif options.reduction:
        reduced = reduction(code)
        path = reduced.path
        print(f"{reduced.barriers} barriers, {reduced.shared_accesses} shared accesses, {reduced.shuffles} shuffles")
    else:
        work = math.prod(options.matmul) if options.matmul else 2 * math.prod(options.attention)
        for loop in product_loops(code, work):
            print(f"a loop of {loop.instructions} instructions ({loop}), {loop.total(MATRIX)} of them matrix")
        path = steady_loop(code, work).consumer
    names = Counter(find(r"^(?:@\S+ )?([^ .]+)", line) for line in path)
    print("\n".join(path) if options.list else ", ".join(f"{name} {times}" for name, times in names.most_common()))


if __name__ == "__main__":
    main()
