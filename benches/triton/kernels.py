"""Triton's side of each comparison. Matrices are row-major and contiguous."""

import triton
import triton.language as tl

# Transfers. A peer's address is found through a table of heap bases.


@triton.jit
def translate(pointer: tl.tensor, rank: tl.tensor, peer: tl.tensor, heap_bases: tl.tensor) -> tl.tensor:
    offset = pointer.to(tl.int64) - tl.load(heap_bases + rank)
    remote = (tl.load(heap_bases + peer) + offset).to(pointer.dtype)
    # Without the hint Triton loses the alignment, and falls back to 4-byte accesses.
    return tl.multiple_of(remote, 16)


@triton.jit
def move(src: tl.tensor, dst: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, tl.load(src + at, at < count), at < count)


@triton.jit
def put(
    src: tl.tensor, dst: tl.tensor, count: tl.tensor, rank: tl.tensor, peer: tl.tensor, heap_bases: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    move(src, translate(dst, rank, peer, heap_bases), count, BLOCK)


@triton.jit
def get(
    src: tl.tensor, dst: tl.tensor, count: tl.tensor, rank: tl.tensor, peer: tl.tensor, heap_bases: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    move(translate(src, rank, peer, heap_bases), dst, count, BLOCK)


@triton.jit
def copy(
    src: tl.tensor, dst: tl.tensor, count: tl.tensor, rank: tl.tensor, source: tl.tensor, peer: tl.tensor,
    heap_bases: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    move(translate(src, rank, source, heap_bases), translate(dst, rank, peer, heap_bases), count, BLOCK)


@triton.jit
def put_signal(
    src: tl.tensor, dst: tl.tensor, count: tl.tensor, signals: tl.tensor, rank: tl.tensor, peer: tl.tensor,
    heap_bases: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    put(src, dst, count, rank, peer, heap_bases, BLOCK)
    signal = translate(signals, rank, peer, heap_bases) + tl.program_id(0)
    tl.atomic_add(signal, 1, sem="release", scope="sys")


# Row reductions, of R rows of up to C elements in each program.


@triton.jit
def places(rows: tl.tensor, cols: tl.tensor, R: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The offsets of this program's elements, and which of them exist. One row is a vector."""
    col = tl.arange(0, C)
    if R == 1:
        at, live = tl.program_id(0) * cols + col, col < cols
    else:
        row = (tl.program_id(0) * R + tl.arange(0, R))[:, None]
        at, live = row * cols + col[None, :], (row < rows) & (col[None, :] < cols)
    return at, live


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor, R: tl.constexpr, C: tl.constexpr) -> None:
    at, live = places(rows, cols, R, C)
    values = tl.load(x + at, live, float("-inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, -1, keep_dims=R > 1))
    tl.store(out + at, powers / tl.sum(powers, -1, keep_dims=R > 1), live)


@triton.jit
def rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor, R: tl.constexpr, C: tl.constexpr
) -> None:
    at, live = places(rows, cols, R, C)
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    scales = tl.rsqrt(tl.sum(values * values, -1, keep_dims=R > 1) / cols + 1e-5)
    col = tl.arange(0, C)
    if R > 1:
        # Loaded as a whole tile, the weights need no change of layout.
        col = tl.broadcast_to(col[None, :], (R, C))
    tl.store(out + at, values * scales * tl.load(weight + col, col < cols).to(tl.float32), live)


# Products. With TMA the matrices are tensor descriptors, and otherwise pointers. SPECIALIZE asks for a producer warp.
# On Hopper, Triton can specialize warps only if the kernel makes its own descriptors, so it is then given pointers.


@triton.jit
def product_tile(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, tile: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TMA: tl.constexpr, SPECIALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """K must divide `k`, and rows and columns past the edge wrap round, so that the loop needs no mask."""
    # Tiles are numbered down each column of a band of 8 rows, so that programs which run together share factors.
    band = 8 * tl.cdiv(n, N)
    top = tile // band * 8
    height = tl.minimum(tl.cdiv(m, M) - top, 8)
    row, col = (top + tile % band % height) * M, tile % band // height * N
    accumulator = tl.zeros((M, N), tl.float32)
    if TMA:
        for step in tl.range(k // K, warp_specialize=SPECIALIZE):
            accumulator = tl.dot(a.load([row, step * K]), b.load([step * K, col]), accumulator)
        out.store([row, col], accumulator.to(tl.bfloat16))
    else:
        rows, cols, depth = row + tl.arange(0, M), col + tl.arange(0, N), tl.arange(0, K)
        from_a = a + ((rows % m)[:, None] * k + depth[None, :])
        from_b = b + (depth[:, None] * n + (cols % n)[None, :])
        for _ in range(k // K):
            accumulator = tl.dot(tl.load(from_a), tl.load(from_b), accumulator)
            from_a += K
            from_b += K * n
        live = (rows[:, None] < m) & (cols[None, :] < n)
        tl.store(out + (rows[:, None] * n + cols[None, :]), accumulator.to(tl.bfloat16), live)


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TMA: tl.constexpr, SPECIALIZE: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each program computes one tile. A persistent grid has one program for each multiprocessor instead."""
    if SPECIALIZE:
        a = tl.make_tensor_descriptor(a, [m, k], [k, 1], [M, K])
        b = tl.make_tensor_descriptor(b, [k, n], [n, 1], [K, N])
        out = tl.make_tensor_descriptor(out, [m, n], [n, 1], [M, N])
    if PERSISTENT:
        tiles = tl.cdiv(m, M) * tl.cdiv(n, N)
        for tile in tl.range(
            tl.program_id(0), tiles, tl.num_programs(0), flatten=not SPECIALIZE, warp_specialize=SPECIALIZE
        ):
            product_tile(a, b, out, m, n, k, tile, M, N, K, TMA, False)
    else:
        product_tile(a, b, out, m, n, k, tl.program_id(0), M, N, K, TMA, SPECIALIZE)


@triton.jit
def load_rows(matrix: tl.tensor, row: tl.tensor, R: tl.constexpr, D: tl.constexpr, TMA: tl.constexpr) -> tl.tensor:
    if TMA:
        tile = matrix.load([row, 0])
    else:
        tile = tl.load(matrix + row * D + (tl.arange(0, R)[:, None] * D + tl.arange(0, D)[None, :]))
    return tile


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, length: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, TMA: tl.constexpr, SPECIALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Causal attention, step for step as in tests/models/kernels.rs. M must divide `length`, so no load is masked."""
    if SPECIALIZE:
        rows = tl.num_programs(1) * length
        q = tl.make_tensor_descriptor(q, [rows, D], [D, 1], [M, D])
        k = tl.make_tensor_descriptor(k, [rows, D], [D, 1], [N, D])
        v = tl.make_tensor_descriptor(v, [rows, D], [D, 1], [N, D])
        out = tl.make_tensor_descriptor(out, [rows, D], [D, 1], [M, D])
    row, first = tl.program_id(0) * M, tl.program_id(1) * length
    scale: tl.constexpr = 1.4426950408889634 / D**0.5
    queries = load_rows(q, first + row, M, D, TMA)
    maxima = tl.full((M,), float("-inf"), tl.float32)
    totals = tl.zeros((M,), tl.float32)
    accumulator = tl.zeros((M, D), tl.float32)
    for is_diagonal in tl.static_range(2):
        for col in tl.range(row * is_diagonal, row + M * is_diagonal, N, warp_specialize=SPECIALIZE):
            scores = tl.dot(queries, load_rows(k, first + col, N, D, TMA).T)
            if is_diagonal:
                is_seen = col - row + tl.arange(0, N)[None, :] <= tl.arange(0, M)[:, None]
                scores = tl.where(is_seen, scores, float("-inf"))
            new_maxima = tl.maximum(maxima, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_maxima[:, None])
            decay = tl.exp2(maxima - new_maxima)
            values = load_rows(v, first + col, N, D, TMA)
            accumulator = tl.dot(weights.to(tl.bfloat16), values, accumulator * decay[:, None])
            totals = totals * decay + tl.sum(weights, 1)
            maxima = new_maxima
    result = (accumulator * (1.0 / totals)[:, None]).to(tl.bfloat16)
    if TMA:
        out.store([first + row, 0], result)
    else:
        tl.store(out + (first + row) * D + (tl.arange(0, M)[:, None] * D + tl.arange(0, D)[None, :]), result)
