"""Prints Triton's layouts for one of AMD's matrix instructions, with its factors exchanged.

The arguments are `mfma` or `wmma`, Triton's number for the generation, M, K, and the lanes of a factor in each thread.
The output is JSON: for each of A, B and C, the rows and columns of the registers' bits and of the threads' bits.
"""

import json
import sys

from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl


def main() -> None:
    version, side, depth, width = map(int, sys.argv[2:])
    if sys.argv[1] == "mfma":
        result = gl.amd.AMDMFMALayout(version, [side, side, depth], transposed=True, warps_per_cta=[1, 1])
    else:
        result = gl.amd.AMDWMMALayout(version, transposed=True, warp_bases=[])
    a, b = (gl.DotOperandLayout(index, result, width) for index in (0, 1))

    context = ir.context()
    ir.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context, "gfx942")
    shapes = [(a, [side, depth]), (b, [depth, side]), (result, [side, side])]
    layouts = [builder.to_linear_layout(layout._to_ir(builder), shape) for layout, shape in shapes]
    print(json.dumps([[layout.reg_bases, layout.lane_bases] for layout in layouts]))


if __name__ == "__main__":
    main()
