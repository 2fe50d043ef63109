//! The fastest ways to copy bytes without Iris.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::ptr::{self, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use iris::device::cudarc::driver::{result, sys};
use iris::kernel::Queue;
use iris::{Context, DeviceKind};

use super::Result;
use super::timing::Implementation;

const CACHE_LINE: usize = 64;

/// A smaller share would not repay the cost of starting its thread.
const MIN_BYTES_PER_THREAD: usize = 128 << 10;

/// What to copy. `src` and `dst` are addresses on the device.
#[derive(Clone, Copy)]
pub struct CopyArgs {
    pub src: usize,
    pub dst: usize,
    pub bytes: usize,
    /// The numbers of the ranks that own the source and the destination.
    pub ranks: [usize; 2],
}

type CopyFn = unsafe fn(*const u8, *mut u8, usize);

/// The device's own ways to make this copy, to compare Iris with. Collective.
///
/// # Safety
/// While one of them runs, both ranges must be valid and disjoint. Nothing else may write the source or access the
/// destination.
pub unsafe fn copies(ctx: &Context, args: CopyArgs) -> Result<Vec<Implementation<'_>>> {
    match ctx.device() {
        // SAFETY: the caller upholds the same contract.
        DeviceKind::Cuda => Ok(vec![unsafe { cuda_copy(ctx, args) }?]),
        device if device.is_gpu() => Ok(Vec::new()),
        _ => {
            let threads = ctx.threads().min(args.bytes.div_ceil(MIN_BYTES_PER_THREAD));
            let ways = [("memcpy", ptr::copy_nonoverlapping as CopyFn), ("streaming stores", stream)];
            let implementation = |(name, copy): (&'static str, CopyFn)| Implementation {
                name,
                // SAFETY: the caller upholds the same contract.
                time: Box::new(move |repeats| Ok(unsafe { time_on_threads(copy, args, threads, repeats) })),
            };
            Ok(ways.map(implementation).into())
        }
    }
}

/// Splits the copy among `threads`, and returns the slowest one's time. The threads start together. Unlike the workers
/// of a launch, they do not wait for each other between repeats.
///
/// # Safety
/// As for [`copies`].
unsafe fn time_on_threads(copy: CopyFn, args: CopyArgs, threads: usize, repeats: u32) -> Duration {
    let share = args.bytes.div_ceil(threads).next_multiple_of(CACHE_LINE);
    let ready = AtomicUsize::new(0);
    let time_share = |index: usize| {
        let start = (index * share).min(args.bytes);
        let (src, dst) =
            (with_exposed_provenance(args.src + start), with_exposed_provenance_mut(args.dst + start));
        // SAFETY: the shares are disjoint, and within the caller's ranges.
        let copy_share = || unsafe { copy(src, black_box(dst), share.min(args.bytes - start)) };
        copy_share();
        ready.fetch_add(1, Relaxed);
        while ready.load(Relaxed) < threads {
            thread::yield_now();
        }
        let start = Instant::now();
        (0..repeats).for_each(|_| copy_share());
        start.elapsed()
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|index| scope.spawn(move || time_share(index))).collect();
        let own = time_share(0);
        others.into_iter().map(|other| other.join().expect("a copy does not panic")).fold(own, Duration::max)
    })
}

/// Copies with the widest non-temporal stores that the processor has.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
unsafe fn stream(src: *const u8, dst: *mut u8, bytes: usize) {
    let head = (dst.addr().wrapping_neg() % CACHE_LINE).min(bytes);
    let tail = bytes - (bytes - head) % CACHE_LINE;
    // SAFETY: the three parts make up the caller's ranges, and the middle part is whole aligned cache lines of `dst`.
    // Each loop runs only on a processor that has its instructions.
    unsafe {
        let lines: CopyFn = if is_x86_feature_detected!("avx512f") {
            stream_avx512
        } else if is_x86_feature_detected!("avx") {
            stream_avx
        } else {
            stream_sse2
        };
        ptr::copy_nonoverlapping(src, dst, head);
        lines(src.add(head), dst.add(head), tail - head);
        ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), bytes - tail);
        _mm_sfence();
    }
}

macro_rules! streaming_loop {
    ($name:ident, $feature:literal, $vector:ty, $load:ident, $store:ident) => {
        /// # Safety
        /// As for [`stream`], and `dst` must be whole aligned cache lines.
        #[target_feature(enable = $feature)]
        unsafe fn $name(src: *const u8, dst: *mut u8, bytes: usize) {
            let (src, dst) = (src.cast::<$vector>(), dst.cast::<$vector>());
            for index in 0..bytes / size_of::<$vector>() {
                // SAFETY: the vector is within both ranges, and aligned in `dst`.
                unsafe { $store(dst.add(index), $load(src.add(index))) };
            }
        }
    };
}

streaming_loop!(stream_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512);
streaming_loop!(stream_avx, "avx", __m256i, _mm256_loadu_si256, _mm256_stream_si256);
streaming_loop!(stream_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128);

/// # Safety
/// As for [`copies`].
unsafe fn cuda_copy(ctx: &Context, args: CopyArgs) -> Result<Implementation<'_>> {
    let stream: sys::CUstream = ctx.default_stream().as_raw().ok_or("cuda has no raw stream")?.cast();
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the stream lives as long as `ctx`, and the driver writes one value through each pointer.
    let card = unsafe {
        sys::cuStreamGetCtx(stream, &mut context).result()?;
        sys::cuCtxSetCurrent(context).result()?;
        sys::cuCtxGetDevice(&mut device).result()?;
        result::device::get_uuid(device)?.bytes
    };
    let cards = ctx.all_gather(card)?;
    let is_local = args.ranks.iter().all(|&rank| cards[rank] == card);
    let name = match ctx.all_gather(is_local)?.contains(&false) {
        true => "cuMemcpyDtoD",
        false => "cuMemcpyDtoD (local: one card, not the interconnect)",
    };
    Ok(Implementation::on_stream(ctx, name, move || {
        // SAFETY: the caller vouches for the ranges, and `on_stream` waits for the stream.
        Ok(unsafe { result::memcpy_dtod_async(args.dst as u64, args.src as u64, args.bytes, stream) }?)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_on_any_threads_copies_exactly_the_range() {
        let src: Vec<u8> = (0..1200).map(|index| (index % 251 + 1) as u8).collect();
        for (skip, bytes, threads) in
            [(0, 1, 1), (1, 63, 2), (5, 64, 1), (63, 129, 3), (7, 1000, 4), (0, 65, 8)]
        {
            let mut dst = vec![0; src.len()];
            let (from, to) = (src.as_ptr().expose_provenance(), dst[skip..].as_mut_ptr().expose_provenance());
            let args = CopyArgs { src: from, dst: to, bytes, ranks: [0; 2] };
            // SAFETY: the ranges are within two vectors of this thread.
            unsafe { time_on_threads(stream, args, threads, 1) };
            let mut expected = vec![0; src.len()];
            expected[skip..][..bytes].copy_from_slice(&src[..bytes]);
            assert_eq!(dst, expected, "{bytes} bytes at {skip} on {threads}");
        }
    }
}
