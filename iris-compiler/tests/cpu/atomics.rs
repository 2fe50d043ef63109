//! Atomics give the old value, lose no update, and publish what came before them.

use std::thread;

use iris_compiler::ir::*;

use crate::arithmetic::float_bits;
use crate::harness::{Packed, at, at_every_level, kernel};

#[test]
fn each_operation_updates_live_lanes_and_gives_the_old_value() {
    type Case = (fn(Value, Value) -> AtomicOp, fn(i32) -> i32);
    let cases: [Case; 11] = [
        (|_, _| AtomicOp::Load, |old| old),
        (|x, _| AtomicOp::Store(x), |_| 6),
        (|x, _| AtomicOp::Add(x), |old| old + 6),
        (|x, _| AtomicOp::Sub(x), |old| old - 6),
        (|x, _| AtomicOp::And(x), |old| old & 6),
        (|x, _| AtomicOp::Or(x), |old| old | 6),
        (|x, _| AtomicOp::Xor(x), |old| old ^ 6),
        (|x, _| AtomicOp::Min(x), |old| old.min(6)),
        (|x, _| AtomicOp::Max(x), |old| old.max(6)),
        (|x, _| AtomicOp::Exchange(x), |_| 6),
        (|new, expected| AtomicOp::CompareExchange { expected, new }, |old| if old == -3 { 6 } else { old }),
    ];
    let shape = Shape { rows: 3, cols: 8 };
    let kernel = kernel(|k, [data, olds], [rows, cols]| {
        let (stride, column) = (k.number(8), k.iota(Axis::Cols, Scalar::I32, shape));
        let [six, minus_three, one] = [6, -3i32 as u128, 1].map(|bits| k.of(Scalar::I32, bits));
        let mut lanes = k.block(shape, [rows, cols], stride);
        lanes.live.mask = k.compare(Comparison::Ne, column, one);
        for (number, (op, _)) in cases.iter().enumerate() {
            // The scalar operation works on the last element.
            for (start, lanes) in [(0, Some(lanes)), (23, None)] {
                let [base, olds] = [data, olds].map(|base| k.skip(base, Scalar::I32, number * 24 + start));
                let access = Access { element: Scalar::I32, base, lanes };
                k.atomic(access, op(six, minus_three), Ordering::Relaxed)
                    .inspect(|&old| k.store(olds, lanes, old));
            }
        }
    });
    for runner in at_every_level(&kernel) {
        let before: [i32; 24] = std::array::from_fn(|lane| lane as i32 - 5);
        let (mut data, mut olds) = ([before; 11], [[99; 24]; 11]);
        runner.run(&[at(&mut data), at(&mut olds), 2, 7]);
        for (number, (_, update)) in cases.iter().enumerate() {
            for (lane, old) in before.into_iter().enumerate() {
                let is_live = lane == 23 || (lane < 16 && lane % 8 < 7 && lane % 8 != 1);
                let wanted =
                    if is_live { (update(old), if number == 1 { 99 } else { old }) } else { (old, 99) };
                assert_eq!((data[number][lane], olds[number][lane]), wanted, "case {number}, lane {lane}");
            }
        }
    }
}

#[test]
fn float_adds_from_several_threads_all_land() {
    for element in [Scalar::F16, Scalar::BF16, Scalar::F32, Scalar::F64] {
        let kernel = kernel(|k, [base], []| {
            let (shape, one) = (Shape::line(8), k.of(element, float_bits(element, 1.0)));
            let (lanes, column) = (k.whole(shape), k.iota(Axis::Cols, Scalar::U64, shape));
            let addressing = Addressing::Indexed { indices: k.with(BinaryOp::And, column, 2) };
            k.atomic(
                Access { element, base, lanes: Some(Lanes { addressing, ..lanes }) },
                AtomicOp::Add(one),
                Ordering::AcqRel,
            );
        });
        for runner in at_every_level(&kernel) {
            let mut totals = Packed::new(element, [0; 4]);
            let args = [totals.at()];
            thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| runner.run_line(&args, 16)))));
            assert_eq!(
                [0, 1, 2, 3].map(|index| totals.get(index)),
                [256.0, 0.0, 256.0, 0.0].map(|sum| float_bits(element, sum))
            );
        }
    }
}

/// More threads than cores pass a token on. Each adds one to a tile that the previous one wrote with streaming stores.
#[test]
fn a_signal_publishes_streaming_stores_round_a_ring() {
    const THREADS: u64 = 8;
    const ROUNDS: u64 = 25;
    let kernel = kernel(|k, [data, token], [position]| {
        let (lanes, round) = (k.whole(Shape::line(256)), k.program(0));
        let first = k.with(BinaryOp::Mul, round, THREADS);
        let turn = k.binary(BinaryOp::Add, first, position);
        let seen = k.wait(token, turn);
        let tile = k.load(Scalar::U64, data, lanes);
        let [tile, next] = [tile, seen].map(|value| k.with(BinaryOp::Add, value, 1));
        k.store_with(StoreCache::Streaming, data, lanes, tile);
        k.signal(token, next);
    });
    for runner in at_every_level(&kernel) {
        let (mut data, mut token) = ([0u64; 256], [0u64]);
        let (runner, tile, word) = (&runner, at(&mut data), at(&mut token));
        thread::scope(|scope| {
            (0..THREADS).for_each(|position| {
                drop(scope.spawn(move || runner.run_line(&[tile, word, position], ROUNDS as usize)))
            });
        });
        assert_eq!((runner.fault(), data, token), (None, [THREADS * ROUNDS; 256], [THREADS * ROUNDS]));
    }
}
