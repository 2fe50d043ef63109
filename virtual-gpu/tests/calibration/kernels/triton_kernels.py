"""The usual Triton kernels. All matrices are row-major and contiguous, and every edge is masked."""

import triton
import triton.language as tl


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    """Adds 512 elements in each program."""
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    live = at < count
    tl.store(out + at, tl.load(x + at, live) + tl.load(y + at, live), live)


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, width: tl.tensor) -> None:
    """Takes the softmax of one row, of up to 1,024 elements, in each program."""
    columns = tl.arange(0, 1024)
    at, live = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, live, float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), live)


@triton.jit
def layer_norm(x: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor, width: tl.tensor) -> None:
    """Normalises one row of f16, of up to 1,024 elements, in each program."""
    columns = tl.arange(0, 1024)
    at, live = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, live, 0.0).to(tl.float32)
    centred = tl.where(live, row - tl.sum(row, 0) / width, 0.0)
    normal = centred / tl.sqrt(tl.sum(centred * centred, 0) / width + 1e-5)
    tl.store(out + at, normal * tl.load(scale + columns, live) + tl.load(bias + columns, live), live)


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Computes ROWS x 64 elements of the product in each program."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    accumulator = tl.zeros((ROWS, 64), tl.float32)
    for start in range(0, k, 32):
        depth = start + tl.arange(0, 32)
        from_a = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        from_b = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0.0)
        accumulator = tl.dot(from_a, from_b, accumulator)
    tl.store(out + rows * n + columns, accumulator, (rows < m) & (columns < n))


@triton.jit
def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> None:
    """Causal attention with an online softmax, for ROWS queries in each program. The head has 32 features."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    features = tl.arange(0, 32)[None, :]
    queries = tl.load(q + rows[:, None] * 32 + features, rows[:, None] < length, 0.0)
    largest = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    accumulator = tl.zeros((ROWS, 32), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * ROWS, 32):
        tokens = start + tl.arange(0, 32)
        at, live = tokens[:, None] * 32 + features, tokens[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + at, live, 0.0))) * 32**-0.5
        scores = tl.where(tokens[None, :] <= rows[:, None], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(tl.float16), tl.load(v + at, live, 0.0), accumulator * decay[:, None])
        largest = new_largest
    tl.store(out + rows[:, None] * 32 + features, accumulator / total[:, None], rows[:, None] < length)


@triton.jit
def matmul_by_descriptors(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SPECIALIZED: tl.constexpr,
) -> None:
    """Computes ROWS x COLUMNS elements of the product in each program, through tensor maps that it makes itself.

    With TRANSPOSED, `a` and `b` hold the factors' transposes. With SPECIALIZED, other warps do the loads.
    """
    if TRANSPOSED:
        tiles_a = tl.make_tensor_descriptor(a, [k, m], [m, 1], [DEPTH, ROWS])
        tiles_b = tl.make_tensor_descriptor(b, [n, k], [k, 1], [COLUMNS, DEPTH])
    else:
        tiles_a = tl.make_tensor_descriptor(a, [m, k], [k, 1], [ROWS, DEPTH])
        tiles_b = tl.make_tensor_descriptor(b, [k, n], [n, 1], [DEPTH, COLUMNS])
    tiles_out = tl.make_tensor_descriptor(out, [m, n], [n, 1], [ROWS, COLUMNS])
    top, left = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(tl.cdiv(k, DEPTH), warp_specialize=SPECIALIZED):
        start = step * DEPTH
        if TRANSPOSED:
            from_a, from_b = tiles_a.load([start, top]).T, tiles_b.load([left, start]).T
        else:
            from_a, from_b = tiles_a.load([top, start]), tiles_b.load([start, left])
        accumulator = tl.dot(from_a, from_b, accumulator)
    tiles_out.store([top, left], accumulator.to(out.dtype.element_ty))
