//! Put, get and copy of whole buffers.

pub(crate) mod block;
mod caching;

use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;
use iris::{DeviceKind, Result, lang};

use crate::error::ensure;
use block::End;
pub use caching::Caching;

/// The size of the tiles with which [`Transfers`] launches its kernels on a GPU. Each thread gets 16 or 32 bytes, and
/// there are enough programs to fill the card.
#[doc(hidden)]
pub const GPU_TILE_BYTES: usize = 4096;

/// The `BLOCK` on the host, where a longer tile spreads the cost of its unaligned ends over more elements.
#[doc(hidden)]
pub const HOST_BLOCK: usize = 16_384;

/// Copies each program's tile of `src` to `peer`'s `dst`.
#[iris_kernel]
pub fn put<T: Element, const BLOCK: usize>(
    src: View<T>,
    dst: Symmetric<T>,
    peer: Rank,
    #[comptime] load: LoadCache,
    #[comptime] store: StoreCache,
) {
    let at = program_id() * BLOCK;
    lang::put(src.tile::<BLOCK>(at).cache(load), dst.tile::<BLOCK>(at).cache(store), peer);
}

/// Copies each program's tile of `peer`'s `src` to `dst`.
#[iris_kernel]
pub fn get<T: Element, const BLOCK: usize>(
    src: Symmetric<T>,
    dst: View<T>,
    peer: Rank,
    #[comptime] load: LoadCache,
    #[comptime] store: StoreCache,
) {
    let at = program_id() * BLOCK;
    lang::get(src.tile::<BLOCK>(at).cache(load), dst.tile::<BLOCK>(at).cache(store), peer);
}

/// Copies each program's tile of `src` on `src_rank` to `dst` on `dst_rank`.
#[iris_kernel]
pub fn copy<T: Element, const BLOCK: usize>(
    src: Symmetric<T>,
    src_rank: Rank,
    dst: Symmetric<T>,
    dst_rank: Rank,
    #[comptime] load: LoadCache,
    #[comptime] store: StoreCache,
) {
    let at = program_id() * BLOCK;
    let (src, dst) = (src.on(src_rank), dst.on(dst_rank));
    lang::copy(src.tile::<BLOCK>(at).cache(load), dst.tile::<BLOCK>(at).cache(store));
}

/// Evaluates `body` with the constant `BLOCK` set to the tile size that suits `device` and the type `T`.
macro_rules! with_block {
    (= $lanes:ident $(/ $bytes:literal)?, $body:expr) => {{
        const BLOCK: usize = $crate::transfer::$lanes $(/ $bytes)?;
        $body
    }};
    ($device:expr, $body:expr) => {
        match $device {
            DeviceKind::Cpu | DeviceKind::Reference => with_block!(= HOST_BLOCK, $body),
            _ if const { size_of::<T>() == 1 } => with_block!(= GPU_TILE_BYTES, $body),
            _ if const { size_of::<T>() == 2 } => with_block!(= GPU_TILE_BYTES / 2, $body),
            _ if const { size_of::<T>() == 4 } => with_block!(= GPU_TILE_BYTES / 4, $body),
            _ if const { size_of::<T>() == 8 } => with_block!(= GPU_TILE_BYTES / 8, $body),
            _ => with_block!(= GPU_TILE_BYTES / 16, $body),
        }
    };
}
pub(crate) use with_block;

/// Checks a transfer, and launches `kernel` over all of `src` with the tile size and the modifiers that suit the device.
macro_rules! transfer {
    ($kernel:ident($queue:ident, $($argument:expr),*), $src:expr, $dst:expr, $caching:ident) => {{
        let (operation, src, dst) = (stringify!($kernel), $src, $dst);
        check_room(operation, src.0, dst.0)?;
        let (device, len) = ($queue.device(), src.0.len());
        with_block!(device, {
            $queue.include_kernels(|bundle| $caching.bundle_all(bundle, device, $kernel::kernel::<T, BLOCK>))?;
            if !(src.0.is_contiguous() && dst.0.is_contiguous()) {
                return block::transfer($queue.as_stream(), operation, src, dst, $caching);
            }
            check_apart(operation, src, dst)?;
            let (load, store) = $caching.choose(device, len * size_of::<T>());
            $kernel::launch::<T, BLOCK>($queue, len.div_ceil(BLOCK), $($argument,)* load, store)
        })
    }};
}

/// Moves whole buffers between ranks, on a context or a stream.
///
/// A transfer is queued like any launch and involves no other rank's host. The peer sees the data after a barrier.
/// The destination may be longer than the source, but not shorter, and the two must not partly overlap.
///
/// Either buffer may be a [block](Buffer::block) of a matrix, with gaps between its rows. The elements go row by row, in
/// one launch, and the gaps are left alone. The source must then be whole rows of that block's length.
pub trait Transfers: Queue + Sized {
    /// Copies this rank's `src` to `peer`'s `dst`.
    #[track_caller]
    fn put<T: Element>(&self, src: &Buffer<T>, dst: &Buffer<T>, peer: Rank) -> Result<()> {
        self.put_with(src, dst, peer, Caching::default())
    }

    /// Copies `peer`'s `src` to this rank's `dst`.
    #[track_caller]
    fn get<T: Element>(&self, src: &Buffer<T>, dst: &Buffer<T>, peer: Rank) -> Result<()> {
        self.get_with(src, dst, peer, Caching::default())
    }

    /// Copies `src` on `src_rank` to `dst` on `dst_rank`. Neither need be this rank.
    #[track_caller]
    fn copy<T: Element>(
        &self,
        src: &Buffer<T>,
        src_rank: Rank,
        dst: &Buffer<T>,
        dst_rank: Rank,
    ) -> Result<()> {
        self.copy_with(src, src_rank, dst, dst_rank, Caching::default())
    }

    /// [`put`](Self::put) with these cache modifiers.
    #[entry(module = Transfer, name = "put", skip(caching))]
    fn put_with<T: Element>(
        &self,
        src: &Buffer<T>,
        dst: &Buffer<T>,
        peer: Rank,
        caching: Caching,
    ) -> Result<()> {
        transfer!(put(self, src, dst, peer), (src, self.rank()), (dst, peer), caching)
    }

    /// [`get`](Self::get) with these cache modifiers.
    #[entry(module = Transfer, name = "get", skip(caching))]
    fn get_with<T: Element>(
        &self,
        src: &Buffer<T>,
        dst: &Buffer<T>,
        peer: Rank,
        caching: Caching,
    ) -> Result<()> {
        transfer!(get(self, src, dst, peer), (src, peer), (dst, self.rank()), caching)
    }

    /// [`copy`](Self::copy) with these cache modifiers.
    #[entry(module = Transfer, name = "copy", skip(caching))]
    fn copy_with<T: Element>(
        &self,
        src: &Buffer<T>,
        src_rank: Rank,
        dst: &Buffer<T>,
        dst_rank: Rank,
        caching: Caching,
    ) -> Result<()> {
        transfer!(copy(self, src, src_rank, dst, dst_rank), (src, src_rank), (dst, dst_rank), caching)
    }
}

impl<Q: Queue> Transfers for Q {}

fn check_room<T: Element>(operation: &'static str, src: &Buffer<T>, dst: &Buffer<T>) -> Result<()> {
    let (len, room) = (src.len(), dst.len());
    ensure!(len <= room, operation, "the source has {len} elements but the destination has room for {room}");
    Ok(())
}

/// Refuses contiguous buffers that partly overlap, because programs run in any order.
fn check_apart<T: Element>(
    operation: &'static str,
    (src, src_rank): End<'_, T>,
    (dst, dst_rank): End<'_, T>,
) -> Result<()> {
    let distance = src.heap_offset().abs_diff(dst.heap_offset());
    let overlap = src_rank == dst_rank && (1..(src.len() * size_of::<T>()) as u64).contains(&distance);
    ensure!(!overlap, operation, "{src:?} and {dst:?} overlap; go by way of a third buffer");
    Ok(())
}
