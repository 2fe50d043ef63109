"""Times put, get and copy on one GPU, in Iris and then in Triton. It needs `pip install torch triton`.

The peer is the rank itself, so these are local figures, not the interconnect's. The exit status is 1 if Iris is slower.
"""

import argparse
import json
import subprocess
import sys

sys.dont_write_bytecode = True

import torch
import triton

import kernels

BLOCK = 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=1 << 30)
    parser.add_argument("--iris", default="iris", help="the iris command")
    options = parser.parse_args()
    count = options.bytes // 4
    if count < 1:
        parser.error("--bytes must be 4 or more")
    if not torch.cuda.is_available():
        sys.exit("there is no GPU to time; compare.py needs none")

    src, dst = torch.rand(count, device="cuda"), torch.full((count,), -1.0, device="cuda")
    heap_bases = torch.tensor([dst.data_ptr()], device="cuda")
    grid, slower = (triton.cdiv(count, BLOCK),), []
    for op, ranks in {"put": [0, 0], "get": [0, 0], "copy": [0, 0, 0]}.items():
        ours = json.loads(subprocess.check_output([options.iris, "bench", op, "--sizes", str(4 * count), "--json"]))
        kernel = getattr(kernels, op)[grid]
        dst.fill_(-1.0)
        milliseconds = triton.testing.do_bench(
            lambda: kernel(src, dst, count, *ranks, heap_bases, BLOCK), return_mode="median"
        )
        if not torch.equal(src, dst):
            sys.exit(f"Triton's {op} gave a wrong result")
        print(json.dumps(ours | {"triton_us": 1000 * milliseconds}))
        if ours["time_us"] > 1000 * milliseconds:
            slower.append(op)
    if slower:
        sys.exit("Iris is slower at " + ", ".join(slower))


if __name__ == "__main__":
    main()
