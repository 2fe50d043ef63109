//! Tiles that outlive a group: reductions, permutations, and tiles in control flow.

use iris_compiler::ir::*;
use iris_compiler::{Target, math};

use crate::harness::{Guarded, at, at_every_level, kernel, noise, softmax};

/// The order that the IR specifies.
fn sum_by_halves(mut lanes: Vec<f32>) -> f32 {
    lanes.resize(lanes.len().next_power_of_two(), -0.0);
    while lanes.len() > 1 {
        let upper = lanes.split_off(lanes.len() / 2);
        lanes.iter_mut().zip(upper).for_each(|(lower, upper)| *lower += upper);
    }
    lanes[0]
}

#[test]
fn float_reductions_keep_their_order_and_ignore_dead_lanes() {
    let shapes =
        [(1, 1, false), (1, 7, false), (1, 5000, false), (1, 300, true), (13, 21, false), (8, 64, true)];
    for (rows, cols, is_masked) in shapes {
        let shape = Shape { rows, cols };
        let kernel = kernel(|k, [data, out], [live_rows, live_cols]| {
            let (whole, stride) = (k.whole(shape), k.number(0));
            let mut lanes = k.block(shape, [live_rows, live_cols], stride);
            let tile = k.load(Scalar::F32, data, whole);
            if is_masked {
                lanes.live.mask = k.compare(Comparison::Eq, tile, tile);
            }
            for (index, reduction) in [Reduction::Sum, Reduction::Min, Reduction::Max].into_iter().enumerate()
            {
                let (total, place) = (k.reduce(reduction, tile, lanes), k.skip(out, Scalar::F32, index));
                k.store(place, None, total);
            }
        });
        let (height, width) = (rows as usize, cols as usize);
        for runner in at_every_level(&kernel) {
            let counts = [0, 1, 4, 5, 16, 17, 32, 64, 127, 128, 129, 1024, 1025, 4096, 5000]
                .map(|count| count.min(width));
            for (case, live_cols) in counts.into_iter().enumerate() {
                let live_rows = height - usize::from(case % 4 == 3);
                let mut data: Vec<_> = (0..height * width)
                    .map(|lane| (noise(lane) as i32 >> (lane % 20)) as f32 * 0.37)
                    .collect();
                if case % 2 == 1 || is_masked {
                    data.iter_mut().step_by(9).for_each(|lane| *lane = f32::NAN);
                }
                let is_live = |lane: usize| {
                    lane / width < live_rows
                        && lane % width < live_cols
                        && !(is_masked && data[lane].is_nan())
                };
                let or = |dead| {
                    (0..data.len())
                        .map(|lane| if is_live(lane) { data[lane] } else { dead })
                        .collect::<Vec<_>>()
                };
                let extreme = |dead, pick| match or(dead) {
                    lanes if lanes.iter().any(|lane| lane.is_nan()) => f32::NAN,
                    lanes => lanes.into_iter().fold::<_, fn(f32, f32) -> f32>(dead, pick),
                };
                let wanted = [
                    sum_by_halves(or(-0.0)),
                    extreme(f32::INFINITY, f32::min),
                    extreme(f32::NEG_INFINITY, f32::max),
                ];
                let mut out = [1f32; 3];
                runner.run(&[at(&mut data), at(&mut out), live_rows as u64, live_cols as u64]);
                assert_eq!(
                    format!("{out:?}"),
                    format!("{wanted:?}"),
                    "{live_rows} by {live_cols} of {shape:?}"
                );
            }
        }
    }
}

#[test]
fn a_softmax_has_the_same_bits_at_every_level_and_its_prefetches_are_harmless() {
    let (mut from, mut to) = (Guarded::new(), Guarded::new());
    for runner in at_every_level(&softmax(1024)) {
        for n in [1, 100, 781, 1024] {
            let rows: Vec<_> = (0..3 * n).map(|lane| f32::from(noise(lane) as i16) / 1000.0).collect();
            let wanted = rows.chunks(n).flat_map(|row| {
                let greatest = row.iter().copied().fold(f32::MIN, f32::max);
                let weights: Vec<_> = row.iter().map(|lane| math::exp_f32(lane - greatest)).collect();
                let total = sum_by_halves(weights.clone());
                weights.into_iter().flat_map(move |weight| (weight / total).to_le_bytes())
            });
            let [from, to] = [&mut from, &mut to].map(|pages| &mut pages.bytes()[Guarded::BYTES - 12 * n..]);
            from.copy_from_slice(
                rows.iter().map(|lane| lane.to_le_bytes()).collect::<Vec<_>>().as_flattened(),
            );
            runner.run_line(&[at(from), at(to), n as u64], 3);
            assert!(wanted.eq(to.iter().copied()), "rows of {n} at {:?}", runner.level);
        }
    }
}

#[test]
fn integer_reductions_start_from_their_identity() {
    macro_rules! check {
        ($($ty:ident $scalar:ident),*) => {$({
            let kernel = kernel(|k, [data, out], [n]| {
                let lanes = k.line(700, n);
                let tile = k.load(Scalar::$scalar, data, lanes);
                for (index, reduction) in [Reduction::Sum, Reduction::Min, Reduction::Max].into_iter().enumerate() {
                    let (total, place) = (k.reduce(reduction, tile, lanes), k.skip(out, Scalar::$scalar, index));
                    k.store(place, None, total);
                }
            });
            for runner in at_every_level(&kernel) {
                for n in [0, 3, 65, 512, 700] {
                    let (mut data, mut out) = ((0..n).map(|lane| noise(lane) as $ty).collect::<Vec<_>>(), [1 as $ty; 3]);
                    runner.run(&[at(&mut data), at(&mut out), n as u64]);
                    let fold = |start, step: fn($ty, $ty) -> $ty| data.iter().copied().fold(start, step);
                    assert_eq!(out, [fold(0, $ty::wrapping_add), fold($ty::MAX, Ord::min), fold($ty::MIN, Ord::max)]);
                }
            }
        })*};
    }
    check!(i8 I8, u32 U32, i64 I64, u128 U128);
}

#[test]
fn permutations_move_lanes() {
    let shape = |rows, cols| Shape { rows, cols };
    let cases = [
        (shape(1, 37), shape(5, 37), [0, 0, 1]),
        (shape(1, 5), shape(5, 37), [0, 1, 0]),
        (shape(19, 35), shape(35, 19), [0, 1, 35]),
        (shape(32, 48), shape(48, 32), [0, 1, 48]),
        (shape(6, 40), shape(3, 20), [61, 40, 1]),
        (shape(1, 100), shape(1, 33), [1, 0, 3]),
        (shape(1, 40), shape(4, 40), [30, 1 << 30, 1]),
        (shape(1, 40), shape(4, 40), [0, 1, 1 << 30]),
    ];
    for element in [Scalar::U8, Scalar::U32, Scalar::U64] {
        let kernel = kernel(|k, [data, out], []| {
            for (number, (from, to, [offset, row_step, col_step])) in cases.into_iter().enumerate() {
                let (source, target) = (k.whole(from), k.whole(to));
                let tile = k.load(element, data, source);
                let by = Permutation { offset, row_step, col_step };
                let moved =
                    k.value(Op::Permute { tile, from, by }, Type { scalar: element, shape: Some(to) });
                let (moved, place) = (k.cast(moved, Scalar::U64), k.skip(out, Scalar::U64, number * 2048));
                k.store(place, target, moved);
            }
        });
        for runner in at_every_level(&kernel) {
            let (mut data, mut out) =
                (crate::harness::Packed::new(element, (0..2048).map(noise)), vec![0u64; cases.len() * 2048]);
            runner.run(&[data.at(), at(&mut out)]);
            for ((from, to, steps), out) in cases.into_iter().zip(out.chunks(2048)) {
                let ([offset, row_step, col_step], cols) =
                    (steps.map(|step| step as usize), to.cols as usize);
                for (lane, &got) in out[..to.lanes() as usize].iter().enumerate() {
                    let source = offset + lane / cols * row_step + lane % cols * col_step;
                    assert!(
                        source >= from.lanes() as usize || data.get(source) == got.into(),
                        "{steps:?}, lane {lane}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_tile_is_not_overwritten_while_a_broadcast_of_it_is_read() {
    let shape = Shape { rows: 4, cols: 50 };
    let ty = Type { scalar: Scalar::U32, shape: Some(shape) };
    let kernel = kernel(|k, [data], [rounds]| {
        let lanes = k.whole(shape);
        let tile = k.load(Scalar::U32, data, lanes);
        let [last] = k.repeat(rounds, [(tile, ty)], |k, _, [tile]| {
            let by = Permutation { offset: 0, row_step: 0, col_step: 1 };
            let first_row = k.value(Op::Permute { tile, from: shape, by }, ty);
            [k.binary(BinaryOp::Add, tile, first_row)]
        });
        k.store(data, lanes, last);
    });
    for runner in at_every_level(&kernel) {
        let mut data: Vec<u32> = (0..200).collect();
        runner.run(&[at(&mut data), 2]);
        assert!(data.into_iter().eq((0..200).map(|lane| lane + 3 * (lane % 50))));
    }
}

#[test]
fn a_loop_sets_all_its_tiles_at_once() {
    let shape = Shape { rows: 3, cols: 21 };
    let ty = Type { scalar: Scalar::U32, shape: Some(shape) };
    let kernel = kernel(|k, [out], [rounds]| {
        let (row, col, seven) = (
            k.iota(Axis::Rows, Scalar::U32, shape),
            k.iota(Axis::Cols, Scalar::U32, shape),
            k.of(Scalar::U32, 7),
        );
        let initial = [row, col, seven, col, row, seven].map(|value| (value, ty));
        let last = k.repeat(rounds, initial, |k, _, [a, b, c, d, e, _]| {
            let tripled = k.with(BinaryOp::Mul, d, 3);
            let sum = k.binary(BinaryOp::Add, tripled, a);
            [b, c, a, k.binary(BinaryOp::Add, sum, col), d, e]
        });
        let lanes = k.whole(shape);
        for (index, tile) in last.into_iter().enumerate() {
            let place = k.skip(out, Scalar::U32, index * 63);
            k.store(place, lanes, tile);
        }
    });
    for runner in at_every_level(&kernel) {
        for rounds in 0..5 {
            let mut out = [[0u32; 63]; 6];
            runner.run(&[at(&mut out), rounds]);
            for lane in 0..63 {
                let (row, col) = (lane / 21, lane % 21);
                let wanted = (0..rounds).fold([row, col, 7, col, row, 7], |[a, b, c, d, e, _], _| {
                    [b, c, a, 3 * d + a + col, d, e]
                });
                assert_eq!(out.map(|tile| tile[lane as usize]), wanted, "lane {lane} after {rounds} rounds");
            }
        }
    }
}

#[test]
fn an_accumulator_is_updated_in_its_one_slot() {
    let shape = Shape::line(4096);
    let kernel = kernel(|k, [data], [rounds]| {
        let (lanes, zero) = (k.whole(shape), k.of(Scalar::U32, 0));
        let [total] = k.repeat(
            rounds,
            [(zero, Type { scalar: Scalar::U32, shape: Some(shape) })],
            |k, round, [total]| {
                let row = k.offset(data, Scalar::U32, round);
                let tile = k.load(Scalar::U32, row, lanes);
                [k.binary(BinaryOp::Add, total, tile)]
            },
        );
        k.store(data, lanes, total);
    });
    assert!(crate::common::compiler().compile(&kernel, Target::HOST).unwrap().scratch_bytes < 2 * 4 * 4096);
    for runner in at_every_level(&kernel) {
        let mut data: Vec<u32> = (0..4098).collect();
        runner.run(&[at(&mut data), 3]);
        assert!(data[..4096].iter().copied().eq((0..4096).map(|lane| 3 * lane + 3)));
    }
}

#[test]
fn a_tile_is_computed_as_far_as_its_longest_reader_needs() {
    let shape = Shape::line(100);
    let kernel = kernel(|k, [out, length], [short]| {
        let column = k.iota(Axis::Cols, Scalar::U32, shape);
        let (square, lanes) = (k.binary(BinaryOp::Mul, column, column), k.line(100, short));
        let total = k.reduce(Reduction::Sum, square, lanes);
        let long = k.load(Scalar::U64, length, None);
        let (lanes, shifted) = (k.line(100, long), k.binary(BinaryOp::Add, square, total));
        k.store(out, lanes, shifted);
    });
    for runner in at_every_level(&kernel) {
        let mut out = [0u32; 100];
        runner.run(&[at(&mut out), at(&mut [90u64]), 3]);
        assert_eq!(out, std::array::from_fn(|lane| if lane < 90 { (lane * lane + 5) as u32 } else { 0 }));
    }
}

#[test]
fn a_maximum_taken_during_a_put_sees_the_lanes_as_they_were_loaded() {
    let kernel = kernel(|k, [from, to, out], [n]| {
        let lanes = k.line(256, n);
        let tile = k.load(Scalar::U32, from, lanes);
        let bumped = k.with(BinaryOp::Add, tile, 1000);
        k.store_with(StoreCache::Streaming, to, lanes, bumped);
        for (index, (reduction, tile)) in
            [(Reduction::Sum, bumped), (Reduction::Max, tile)].into_iter().enumerate()
        {
            let (total, place) = (k.reduce(reduction, tile, lanes), k.skip(out, Scalar::U32, index));
            k.store(place, None, total);
        }
    });
    for runner in at_every_level(&kernel) {
        for to in [0, 1, 301, 302] {
            let (mut data, mut out) = ((0..600).collect::<Vec<u32>>(), [0u32; 2]);
            runner.run(&[at(&mut data), at(&mut data[to..]), at(&mut out), 201]);
            assert_eq!(out, [(1000..1201).sum(), 200], "to {to}");
        }
    }
}
