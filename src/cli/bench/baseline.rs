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
use super::timing::Contender;

const CACHE_LINE: usize = 64;

/// A thread gets at least this many bytes. Less would not repay telling it to start.
const LEAST_SHARE: usize = 128 << 10;

/// A copy, by the device's addresses.
#[derive(Clone, Copy)]
pub struct Route {
    pub src: usize,
    pub dst: usize,
    pub bytes: usize,
    /// The numbers of the ranks whose memory it reads and writes.
    pub ranks: [usize; 2],
}

type CopyFn = unsafe fn(*const u8, *mut u8, usize);

/// The device's own ways to make this copy. Collective.
///
/// # Safety
/// While a contender runs, both ranges must be valid and apart, nothing else may write the source, and nothing else
/// may access the destination.
pub unsafe fn copies(ctx: &Context, route: Route) -> Result<Vec<Contender<'_>>> {
    match ctx.device() {
        // SAFETY: the caller's promise is the same.
        DeviceKind::Cuda => Ok(vec![unsafe { cuda_copy(ctx, route) }?]),
        device if device.is_gpu() => Ok(Vec::new()),
        _ => {
            let threads = ctx.threads().min(route.bytes.div_ceil(LEAST_SHARE));
            let ways = [("memcpy", ptr::copy_nonoverlapping as CopyFn), ("streaming stores", stream)];
            let contender = |(name, copy): (&str, CopyFn)| Contender {
                name: name.into(),
                // SAFETY: the caller's promise is the same.
                time: Box::new(move |repeats| Ok(unsafe { time_on_threads(copy, route, threads, repeats) })),
            };
            Ok(ways.map(contender).into())
        }
    }
}

/// The slowest thread's time. The threads start together, and unlike a launch's, do not meet between repeats.
///
/// # Safety
/// As for [`copies`].
unsafe fn time_on_threads(copy: CopyFn, route: Route, threads: usize, repeats: u32) -> Duration {
    let share = route.bytes.div_ceil(threads).next_multiple_of(CACHE_LINE);
    let warm = AtomicUsize::new(0);
    let time_share = |index: usize| {
        let start = (index * share).min(route.bytes);
        let (src, dst) =
            (with_exposed_provenance(route.src + start), with_exposed_provenance_mut(route.dst + start));
        // SAFETY: the shares are apart, and within the caller's ranges.
        let copy_share = || unsafe { copy(src, black_box(dst), share.min(route.bytes - start)) };
        copy_share();
        warm.fetch_add(1, Relaxed);
        while warm.load(Relaxed) < threads {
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
    // SAFETY: the three parts make up the caller's ranges, the middle one is whole aligned lines of `dst`, and each
    // loop runs only where its instructions exist.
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
unsafe fn cuda_copy(ctx: &Context, route: Route) -> Result<Contender<'_>> {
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
    let is_local = route.ranks.iter().all(|&rank| cards[rank] == card);
    let name = match ctx.all_gather(is_local)?.contains(&false) {
        true => "cuMemcpyDtoD",
        false => "cuMemcpyDtoD (local: one card, not the interconnect)",
    };
    Ok(Contender::on_stream(ctx, name, move || {
        // SAFETY: the caller vouches for the ranges, and the contender waits for the stream.
        Ok(unsafe { result::memcpy_dtod_async(route.dst as u64, route.src as u64, route.bytes, stream) }?)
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
            let route = Route { src: from, dst: to, bytes, ranks: [0; 2] };
            // SAFETY: the ranges are within two vectors of this thread.
            unsafe { time_on_threads(stream, route, threads, 1) };
            let mut expected = vec![0; src.len()];
            expected[skip..][..bytes].copy_from_slice(&src[..bytes]);
            assert_eq!(dst, expected, "{bytes} bytes at {skip} on {threads}");
        }
    }
}
