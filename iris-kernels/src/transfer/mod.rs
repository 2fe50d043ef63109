//! Put, get and copy of whole buffers.

mod caching;

use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;
use iris::{DeviceKind, Result, lang};

use crate::error::ensure;
pub use caching::Caching;

/// The `BLOCK` with which [`Transfers`] launches its kernels on a GPU. Each thread gets at least 16 bytes, and there
/// are enough programs to fill the card.
#[doc(hidden)]
pub const GPU_BLOCK: usize = 1024;

/// As [`GPU_BLOCK`], for elements of one or two bytes.
#[doc(hidden)]
pub const GPU_NARROW_BLOCK: usize = 4096;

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
    (= $lanes:ident, $body:expr) => {{
        const BLOCK: usize = $crate::transfer::$lanes;
        $body
    }};
    ($device:expr, $body:expr) => {
        match $device {
            DeviceKind::Cpu | DeviceKind::Reference => with_block!(= HOST_BLOCK, $body),
            _ if const { size_of::<T>() < 4 } => with_block!(= GPU_NARROW_BLOCK, $body),
            _ => with_block!(= GPU_BLOCK, $body),
        }
    };
}
pub(crate) use with_block;

/// Launches `kernel` over all of `src`, with the tile size and the modifiers that suit the device.
macro_rules! launch_over {
    ($src:ident, $kernel:ident($queue:ident, $($argument:expr),*), $caching:ident) => {{
        let (device, len) = ($queue.device(), $src.len());
        with_block!(device, {
            $queue.include_kernels(|bundle| $caching.bundle_all(bundle, device, $kernel::kernel::<T, BLOCK>))?;
            let (load, store) = $caching.choose(device, len * size_of::<T>());
            $kernel::launch::<T, BLOCK>($queue, len.div_ceil(BLOCK), $($argument,)* load, store)
        })
    }};
}

/// Moves whole buffers between ranks, on a context or a stream.
///
/// A transfer is queued like any launch and involves no other rank's host. The peer sees the data after a barrier.
/// The destination may be longer than the source, but not shorter, and the two must not partly overlap.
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
        check_buffers("put", src, dst, peer == self.rank())?;
        launch_over!(src, put(self, src, dst, peer), caching)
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
        check_buffers("get", src, dst, peer == self.rank())?;
        launch_over!(src, get(self, src, dst, peer), caching)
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
        check_buffers("copy", src, dst, src_rank == dst_rank)?;
        launch_over!(src, copy(self, src, src_rank, dst, dst_rank), caching)
    }
}

impl<Q: Queue> Transfers for Q {}

/// Checks that `dst` is long enough. Programs run in any order, so buffers that partly overlap are refused too.
fn check_buffers<T: Element>(
    operation: &'static str,
    src: &Buffer<T>,
    dst: &Buffer<T>,
    on_one_rank: bool,
) -> Result<()> {
    let (len, room) = (src.len(), dst.len());
    ensure!(len <= room, operation, "the source has {len} elements but the destination has room for {room}");
    let distance = src.heap_offset().abs_diff(dst.heap_offset());
    let overlap = on_one_rank && (1..(len * size_of::<T>()) as u64).contains(&distance);
    ensure!(!overlap, operation, "{src:?} and {dst:?} overlap; go by way of a third buffer");
    Ok(())
}
