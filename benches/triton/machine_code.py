"""Reads what a kernel costs from its machine code: SASS for sm_90, assembly for gfx942."""

import re
import subprocess
from collections import deque
from dataclasses import dataclass

import triton
from triton.backends.nvidia.compiler import get_ptxas

TILE_BYTES = 4096
WIDE_LOAD = re.compile(r"LDG\.E\S*\.128|global_load_dwordx4")
WIDE_STORE = re.compile(r"STG\.E\S*\.128|global_store_dwordx4")
SIGNAL = re.compile(r"(REDG?|ATOMG)\.E\.ADD|global_atomic_add")
MEMORY = re.compile(r"\b(LDG|STG|REDG?|ATOMG|LD[LS]?|ST[LS]?)\b|^(global|flat|scratch|ds)_")
# AMD reads arguments and tables through its scalar unit. NVIDIA's arguments are operands.
SCALAR_LOAD = re.compile(r"^s_load")


@dataclass
class Cost:
    instructions: int
    wide: int
    other_memory: int
    scalar_loads: int
    registers: int
    spills: int
    occupancy: float

    @property
    def memory_instructions(self):
        return self.wide + self.other_memory + self.scalar_loads


def ptxas(ptx, cubin):
    """Assembles with the ptxas that Triton itself uses, and gives its report."""
    command = [get_ptxas(90).path, "-v", "-arch", "sm_90a", ptx, "-o", cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def nvidia_cost(ptx, signals):
    cubin = ptx.with_suffix(".cubin")
    report = ptxas(ptx, cubin)
    sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    lines = [re.sub(r"/\*.*?\*/|//.*", "", line).strip(" \t;") for line in sass.splitlines()]
    threads = number(r"\.reqntid (\d+)", ptx.read_text())
    registers = number(r"Used (\d+) registers", report)
    warps = threads // 32
    blocks = min(32, 64 // warps, 65536 // (round_up(registers, 8) * threads))
    spills = number(r"(\d+) bytes spill stores", report)
    return cost(full_tile_path(lines, threads, signals), registers, spills, blocks * warps / 64)


def amd_cost(assembly, signals):
    text = assembly.read_text()
    lines = [line.split(";")[0].strip() for line in text.split(".amdhsa_kernel")[0].splitlines()]
    threads = number(r"\.max_flat_workgroup_size:\s*(\d+)", text)
    registers = number(r"\.vgpr_count:\s*(\d+)", text)
    scalar_registers = number(r"\.sgpr_count:\s*(\d+)", text)
    waves = min(8, 512 // round_up(registers, 8), 800 // round_up(scalar_registers, 16))
    spills = number(r"\.vgpr_spill_count:\s*(\d+)", text) + number(r"\.sgpr_spill_count:\s*(\d+)", text)
    return cost(full_tile_path(lines, threads, signals), registers, spills, waves / 8)


def cost(path, registers, spills, occupancy):
    def count(pattern):
        return sum(bool(pattern.search(line)) for line in path)

    wide = count(WIDE_LOAD) + count(WIDE_STORE)
    return Cost(len(path), wide, count(MEMORY) - wide, count(SCALAR_LOAD), registers, spills, occupancy)


def full_tile_path(lines, threads, signals):
    """The shortest way through the code that moves a thread's share of a tile, and signals if the kernel does."""
    code, labels = [], {}
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith("."):
            code.append(line)

    share = TILE_BYTES // 16 // threads
    goal = (share, share, int(signals))
    queue, seen = deque([(0, (0, 0, 0), [])]), set()
    while queue:
        at, done, path = queue.popleft()
        if (at, done) in seen or at == len(code):
            continue
        seen.add((at, done))
        line, path = code[at], path + [code[at]]
        done = tuple(n + bool(kind.search(line)) for n, kind in zip(done, (WIDE_LOAD, WIDE_STORE, SIGNAL)))
        if any(n > most for n, most in zip(done, goal)):
            continue
        ends = re.search(r"\bEXIT|s_endpgm", line)
        if ends and done == goal:
            return path
        jump = re.search(r"(?:\bBRA|s_c?branch).*?(\.L\w+)", line)
        if jump:
            queue.append((labels[jump[1]], done, path))
        if not (ends or jump) or line.startswith(("@", "s_cbranch")):
            queue.append((at + 1, done, path))
    raise SystemExit("no path moves a whole tile in 16-byte accesses")


def number(pattern, text):
    return int(re.search(pattern, text)[1])


def round_up(value, step):
    return -(-value // step) * step
