"""Put, get, copy and put-then-signal in Triton, with addresses translated through a table of heap bases."""

import triton
import triton.language as tl


@triton.jit
def translate(pointer, rank, peer, heap_bases):
    offset = pointer.to(tl.int64) - tl.load(heap_bases + rank)
    remote = (tl.load(heap_bases + peer) + offset).to(pointer.dtype)
    # Without the hint Triton loses the alignment, and falls back to 4-byte accesses.
    return tl.multiple_of(remote, 16)


@triton.jit
def lanes(count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < count


@triton.jit
def put(src, dst, count, rank, peer, heap_bases, BLOCK: tl.constexpr):
    at, live = lanes(count, BLOCK)
    tl.store(translate(dst, rank, peer, heap_bases) + at, tl.load(src + at, live), live)


@triton.jit
def get(src, dst, count, rank, peer, heap_bases, BLOCK: tl.constexpr):
    at, live = lanes(count, BLOCK)
    tl.store(dst + at, tl.load(translate(src, rank, peer, heap_bases) + at, live), live)


@triton.jit
def copy(src, dst, count, rank, source, peer, heap_bases, BLOCK: tl.constexpr):
    at, live = lanes(count, BLOCK)
    tile = tl.load(translate(src, rank, source, heap_bases) + at, live)
    tl.store(translate(dst, rank, peer, heap_bases) + at, tile, live)


@triton.jit
def put_signal(src, dst, count, signals, rank, peer, heap_bases, BLOCK: tl.constexpr):
    put(src, dst, count, rank, peer, heap_bases, BLOCK)
    signal = translate(signals, rank, peer, heap_bases) + tl.program_id(0)
    tl.atomic_add(signal, 1, sem="release", scope="sys")
