//! Put, get and copy of whole buffers.

mod caching;

use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;
use iris::{DeviceKind, KernelError, Result, bundle, lang};

pub use caching::Caching;

/// The lanes of a tile on a GPU: 16 bytes or more for each thread, and enough programs to fill the card.
#[doc(hidden)]
pub const GPU_BLOCK: usize = 1024;

/// As [`GPU_BLOCK`], for elements of one or two bytes.
#[doc(hidden)]
pub const GPU_NARROW_BLOCK: usize = 4096;

/// The lanes of a tile on the host, where a longer run spreads the cost of its ragged ends.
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
            if bundle::is_recording() {
                $caching.include_every_choice(device, $kernel::kernel::<T, BLOCK>)?;
            }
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
        require_room("put", src, dst, peer == self.rank())?;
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
        require_room("get", src, dst, peer == self.rank())?;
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
        require_room("copy", src, dst, src_rank == dst_rank)?;
        launch_over!(src, copy(self, src, src_rank, dst, dst_rank), caching)
    }
}

impl<Q: Queue> Transfers for Q {}

/// Programs run in any order, so unlike one tile's, a whole transfer's overlap has no meaning.
fn require_room<T: Element>(
    operation: &'static str,
    src: &Buffer<T>,
    dst: &Buffer<T>,
    on_one_rank: bool,
) -> Result<()> {
    let distance = src.heap_offset().abs_diff(dst.heap_offset());
    let cause = if dst.len() < src.len() {
        format!("the source has {} elements but the destination has room for {}", src.len(), dst.len())
    } else if on_one_rank && (1..(src.len() * size_of::<T>()) as u64).contains(&distance) {
        format!("{src:?} and {dst:?} overlap; go by way of a third buffer")
    } else {
        return Ok(());
    };
    Err(KernelError::Arguments { operation, cause }.into())
}
