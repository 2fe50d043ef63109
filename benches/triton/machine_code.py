"""Reads a kernel's machine code: SASS for NVIDIA, and assembly for AMD."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import get_ptxas


@dataclass
class Code:
    instructions: list[str]
    # The index of the instruction that follows each label.
    labels: dict[str, int]
    threads: int
    warps: int
    registers: int
    has_spills: bool
    # Whether the registers leave room for as many warps as a multiprocessor can hold.
    has_full_occupancy: bool


def read(assembly: str, cubin: bytes | None = None) -> Code:
    """Reads AMD's assembly or PTX. PTX is assembled, unless its `cubin` is given."""
    if ".amdgcn_target" in assembly:
        return read_amd(assembly)
    return read_nvidia(assembly, cubin or assemble(assembly))


def assemble(ptx: str) -> bytes:
    """Runs the ptxas that Triton itself uses for this target."""
    arch = find(r"\.target (sm_\w+)", ptx)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([get_ptxas(int(find(r"(\d+)", arch))).path, "-arch", arch, source, "-o", cubin], check=True)
        return cubin.read_bytes()


def output_of(*command: str) -> str:
    """The tools warn of harmless things, so their errors are shown only if they fail."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def read_nvidia(ptx: str, cubin: bytes) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        sass = output_of(triton.knobs.nvidia.nvdisasm.path, "-c", file.name)
        usage = output_of(triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
    instructions, labels = parse([re.sub(r"/\*.*?\*/|//.*", "", line).strip(" \t;") for line in sass.splitlines()])
    threads, registers = int(find(r"\.(?:req|max)ntid (\d+)", ptx)), int(find(r"REG:(\d+)", usage))
    has_spills = any(re.search(r"\b(STL|LDL)\b", line) for line in instructions)
    # A multiprocessor has 65,536 registers for 2,048 threads.
    return Code(instructions, labels, threads, threads // 32, registers, has_spills, registers <= 32)


def read_amd(assembly: str) -> Code:
    def field(name: str) -> int:
        return int(find(rf"\.{name}:\s*(\d+)", assembly))

    body = assembly.split(".amdhsa_kernel")[0]
    instructions, labels = parse([line.split(";")[0].strip() for line in body.splitlines()])
    threads, registers = field("max_flat_workgroup_size"), field("vgpr_count")
    has_spills = field("vgpr_spill_count") + field("sgpr_spill_count") + field("private_segment_fixed_size") > 0
    # A SIMD of CDNA has 512 vector registers and 800 scalar ones for 8 waves, and gives out the latter in sixteens.
    is_full = registers <= 64 and field("sgpr_count") <= 96
    return Code(instructions, labels, threads, threads // field("wavefront_size"), registers, has_spills, is_full)


def parse(lines: list[str]) -> tuple[list[str], dict[str, int]]:
    instructions: list[str] = []
    labels = {}
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(" ".join(line.split()))
    return instructions, labels


def find(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    if not found:
        raise ValueError(f"the assembly has nothing that matches {pattern}")
    return found[1]
