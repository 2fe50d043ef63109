//! Accesses touch their live lanes and no other byte.

use std::time::Duration;

use iris_compiler::abi::Peer;
use iris_compiler::ir::*;
use rustix::time::{ClockId, clock_gettime};

use crate::harness::{Guarded, at, at_every_level, kernel, noise, put};

fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| noise(index) as u8).collect()
}

#[test]
fn ragged_puts_stay_between_guard_pages() {
    let (mut source, mut target, original) = (Guarded::new(), Guarded::new(), pattern(Guarded::BYTES));
    source.bytes().copy_from_slice(&original);
    for (element, block) in
        [(Scalar::I8, 300), (Scalar::BF16, 64), (Scalar::F32, 1024), (Scalar::U64, 5), (Scalar::I128, 9)]
    {
        for cache in [StoreCache::Default, StoreCache::Streaming] {
            for runner in at_every_level(&put(element, block, cache)) {
                let (size, block) = (element.bytes() as usize, block as usize);
                for n in [0, 1, 3, 15, 16, 17, 63, 65, block - 1, block, block + 1, 3 * block + 7] {
                    let (bytes, last) = (n * size, Guarded::BYTES - n * size);
                    for (from, to) in
                        [(0, 0), (last, last), (0, last), (last, 0), (last, size), (0, 64 - size)]
                    {
                        target.bytes().fill(0xee);
                        let args =
                            [at(&mut source.bytes()[from..]), at(&mut target.bytes()[to..]), n as u64, 0];
                        runner.run_line(&args, n.div_ceil(block) + 1);
                        let mut wanted = vec![0xee; Guarded::BYTES];
                        wanted[to..][..bytes].copy_from_slice(&original[from..][..bytes]);
                        assert!(
                            target.bytes() == wanted,
                            "{n} of {element:?}, {from} to {to}, {cache:?}, {:?}",
                            runner.level
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn a_put_goes_to_its_peer_whatever_the_high_bits_of_the_rank() {
    for mut runner in at_every_level(&put(Scalar::U32, 8, StoreCache::Default)) {
        let (mut source, mut heaps) = ([1u32, 2, 3], [0u32; 9]);
        runner.environment.peers[2] = Peer::at((-12i64) as u64);
        runner.run(&[at(&mut source), at(&mut heaps[6..]), 3, 2 + (1 << 40)]);
        assert_eq!(heaps, [0, 0, 0, 1, 2, 3, 0, 0, 0]);
    }
}

#[test]
fn overlapping_tiles_are_read_before_they_are_written() {
    for cache in [StoreCache::Default, StoreCache::WriteThrough] {
        for runner in at_every_level(&put(Scalar::U32, 256, cache)) {
            for (from, to) in [(0, 1), (1, 0), (0, 255), (255, 0), (7, 7), (0, 256)] {
                let mut data: Vec<u32> = (0..512).collect();
                let mut wanted = data.clone();
                wanted.copy_within(from..from + 256, to);
                runner.run(&[at(&mut data[from..]), at(&mut data[to..]), 256, 0]);
                assert_eq!(data, wanted, "{from} to {to}");
            }
        }
    }
}

#[test]
fn a_fill_value_reaches_lanes_that_the_load_does_not() {
    let shape = Shape::line(200);
    let kernel = kernel(|k, [from, to], [n]| {
        let (lanes, whole, fill) = (k.line(200, n), k.whole(shape), k.of(Scalar::I16, 0xffff));
        let tile = k.load(Scalar::I16, from, lanes);
        let ty = Type { scalar: Scalar::Bool, shape: Some(shape) };
        let live = k.value(Op::Within { rows: lanes.live.rows, cols: n }, ty);
        let filled = k.select(live, tile, fill);
        k.store_with(StoreCache::Streaming, to, whole, filled);
    });
    let mut source = Guarded::new();
    source.bytes().fill(1);
    for runner in at_every_level(&kernel) {
        for n in [0, 1, 33, 199, 200] {
            let mut out = [0i16; 202];
            runner.run(&[at(&mut source.bytes()[Guarded::BYTES - 2 * n..]), at(&mut out[1..]), n as u64]);
            assert_eq!(out[..], [vec![0], vec![0x101; n], vec![-1; 200 - n], vec![0]].concat());
        }
    }
}

#[test]
fn strided_rows_leave_their_gaps_alone() {
    for (shape, cache) in [
        (Shape { rows: 5, cols: 70 }, StoreCache::Streaming),
        (Shape { rows: 9, cols: 3 }, StoreCache::Default),
    ] {
        let kernel = kernel(|k, [from, first, second], [rows, cols, stride]| {
            let (packed, spread) = (k.block(shape, [rows, cols], cols), k.block(shape, [rows, cols], stride));
            let tile = k.load(Scalar::U32, from, packed);
            k.store_with(cache, first, spread, tile);
            k.store_with(cache, second, spread, tile);
        });
        let mut source = Guarded::new();
        source.bytes().copy_from_slice(&pattern(Guarded::BYTES));
        for runner in at_every_level(&kernel) {
            let (height, width, stride) = (shape.rows as usize, shape.cols as usize, 77);
            for (rows, cols) in [(0, width), (height, 0), (1, 1), (height - 1, width - 1), (height, width)] {
                let data = &mut source.bytes()[Guarded::BYTES - 4 * rows * cols..];
                let (mut out, mut wanted) = ([7u32; 2000], [7u32; 2000]);
                for (index, bytes) in data.as_chunks().0.iter().enumerate() {
                    for start in [1, 1003] {
                        wanted[start + index / cols * stride + index % cols] = u32::from_le_bytes(*bytes);
                    }
                }
                let sizes = [rows, cols, stride].map(|size| size as u64);
                runner.run(&[[at(data), at(&mut out[1..]), at(&mut out[1003..])], sizes].concat());
                assert_eq!(out, wanted, "{rows} by {cols} of {shape:?}");
            }
        }
    }
}

#[test]
fn gathers_and_scatters_skip_the_wild_indices_of_dead_lanes() {
    for element in [Scalar::U8, Scalar::F32, Scalar::I64] {
        let kernel = kernel(|k, [from, to, table], [n]| {
            let (whole, lanes, limit) = (k.whole(Shape::line(50)), k.line(50, n), k.number(100));
            let indices = k.load(Scalar::U64, table, whole);
            let live = Live { mask: k.compare(Comparison::Lt, indices, limit), ..lanes.live };
            let tile =
                k.load(element, from, Lanes { addressing: Addressing::Indexed { indices }, live, ..lanes });
            let indices = k.with(BinaryOp::Add, indices, 1);
            k.store(to, Lanes { addressing: Addressing::Indexed { indices }, live, ..lanes }, tile);
        });
        let size = element.bytes() as usize;
        for runner in at_every_level(&kernel) {
            let mut table: Vec<u64> =
                (0..50).map(|lane| if lane % 5 == 2 { 1 << 45 } else { lane * 37 % 100 }).collect();
            let (mut from, mut to) = (Guarded::new(), Guarded::new());
            from.bytes().copy_from_slice(&pattern(Guarded::BYTES));
            let mut wanted = vec![0; Guarded::BYTES];
            for start in table[..43].iter().filter(|&&index| index < 100).map(|&index| index as usize * size)
            {
                wanted[start + size..][..size].copy_from_slice(&from.bytes()[start..][..size]);
            }
            runner.run(&[at(from.bytes()), at(to.bytes()), at(&mut table), 43]);
            assert!(to.bytes() == wanted, "{element:?} at {:?}", runner.level);
        }
    }
}

#[test]
fn a_mask_keeps_rows_off_a_guard_page() {
    let shape = Shape::line(128);
    let kernel = kernel(|k, [data], [first]| {
        let (mut lanes, column) = (k.whole(shape), k.iota(Axis::Cols, Scalar::U64, shape));
        lanes.live.mask = k.compare(Comparison::Ge, column, first);
        let tile = k.load(Scalar::U8, data, lanes);
        let tile = k.with(BinaryOp::Add, tile, 3);
        k.store_with(StoreCache::Streaming, data, lanes, tile);
    });
    for runner in at_every_level(&kernel) {
        let mut data = Guarded::new();
        runner.run(&[at(data.bytes()) - 45, 45]);
        assert_eq!(data.bytes()[..128], [vec![3; 83], vec![0; 45]].concat());
    }
}

#[test]
fn the_ring_takes_the_monotonic_clock() {
    let kernel = kernel(|k, [], []| {
        let (ring, now) = (k.value(Op::Ring, Scalar::Ptr), k.value(Op::Clock, Scalar::U64));
        k.store(ring, None, now);
    });
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    for mut runner in at_every_level(&kernel) {
        let (mut ring, before) = ([0u64], now());
        runner.environment.ring = at(&mut ring);
        runner.run(&[]);
        assert!((before..=now()).contains(&Duration::from_nanos(ring[0])));
    }
}

#[test]
fn a_range_of_programs_counts_through_the_grid() {
    let kernel = kernel(|k, [out], []| {
        let [x, y, z] = [0, 1, 2].map(|axis| k.program(axis));
        let [width, height] = [0, 1].map(|axis| k.value(Op::Query(Query::ProgramCount(axis)), Scalar::U64));
        let number = [(height, y), (width, x)].into_iter().fold(z, |number, (count, id)| {
            let scaled = k.binary(BinaryOp::Mul, number, count);
            k.binary(BinaryOp::Add, scaled, id)
        });
        let place = k.offset(out, Scalar::U128, number);
        for (axis, id) in [x, y, z].into_iter().enumerate() {
            let (place, id) = (k.skip(place, Scalar::U32, axis), k.cast(id, Scalar::U32));
            k.store(place, None, id);
        }
    });
    for runner in at_every_level(&kernel) {
        for range in [0..60, 2..3, 3..12, 11..37, 59..60, 20..20] {
            let mut out = [[9u32; 4]; 60];
            runner.run_range(&[at(&mut out)], [3, 4, 5], range.clone());
            let ids =
                |n: usize| if range.contains(&(n as u64)) { [n % 3, n / 3 % 4, n / 12, 9] } else { [9; 4] };
            assert_eq!(out, std::array::from_fn(|number| ids(number).map(|id| id as u32)), "{range:?}");
        }
    }
}
