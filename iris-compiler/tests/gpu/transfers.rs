//! Loads and stores, on the fast path and off it.

use iris_compiler::abi::Peer;
use iris_compiler::ir::*;

use crate::kernels::{copy_block, kernel, put, rows};
use crate::machine::{Memory, machines, noise};

fn bytes(count: usize, seed: usize) -> Memory<u8> {
    Memory::new((0..count).map(|index| noise(seed + index) as u8))
}

fn plain_put(element: Scalar, lanes: u32) -> Kernel {
    put(element, lanes, LoadCache::Default, StoreCache::Default)
}

#[test]
fn put_moves_any_length_between_any_alignments() {
    use Scalar::*;
    for (element, lanes) in
        [(U8, 2048), (BF16, 1024), (F32, 1024), (F64, 100), (U128, 7), (U8, 6), (F32, 20_004)]
    {
        let (size, lanes) = (element.bytes() as usize, lanes as usize);
        for mut machine in machines(&plain_put(element, lanes as u32)) {
            for count in [0, 1, lanes - 1, lanes, lanes + 1, 2 * lanes + 5] {
                for (from, to) in [(0, 0), (1, 0), (0, 3), (1, 1)].map(|(from, to)| (from * size, to * size))
                {
                    let (source, remote) = (bytes((count + 4) * size, 0), bytes((count + 4) * size, 1 << 30));
                    let mut expected = remote.to_vec();
                    expected[to..][..count * size].copy_from_slice(&source.to_vec()[from..][..count * size]);
                    machine.environment.peers[1] = Peer::at(remote.at(0));
                    machine.run(count / lanes + 1, &[source.at(from), to as u64, count as u64]);
                    assert!(remote.to_vec() == expected, "{count} {element:?} from {from} to {to}");
                }
            }
        }
    }
}

#[test]
fn put_moves_a_million_elements() {
    let count = 1_000_003;
    for machine in machines(&plain_put(Scalar::U32, 1024)) {
        let (source, destination) = (Memory::new(0..count as u32), Memory::new(vec![u32::MAX; count]));
        machine.run(count.div_ceil(1024), &[source.at(0), destination.at(0), count as u64]);
        assert!(destination.to_vec() == source.to_vec());
    }
}

#[test]
fn a_put_onto_itself_reads_everything_before_it_writes() {
    for lanes in [1024, 65_536] {
        for machine in machines(&plain_put(Scalar::U32, lanes)) {
            for (from, to) in [(0, 1), (1, 0), (0, 4), (4, 0), (0, 0)] {
                let memory = Memory::new(0..lanes + 4);
                let mut expected = memory.to_vec();
                expected.copy_within(from..from + lanes as usize, to);
                machine.run(1, &[memory.at(from), memory.at(to), lanes.into()]);
                assert!(memory.to_vec() == expected, "{lanes} lanes from {from} to {to}");
            }
        }
    }
}

#[test]
fn a_block_moves_only_its_live_rows_and_columns() {
    for (rows, cols) in [(16, 64), (5, 12), (3, 7), (40, 1), (200, 168)] {
        for machine in machines(&copy_block(Scalar::U16, Shape { rows: rows as u32, cols: cols as u32 })) {
            for (height, width) in [(rows, cols), (rows - 1, cols), (rows, cols - 1), (0, cols), (1, 1)] {
                for (from, to) in [(cols, cols), (cols + 8, cols + 16), (cols + 1, cols), (cols, cols + 2)] {
                    let source = Memory::new((0..rows * from).map(|index| noise(index) as u16));
                    let destination = Memory::new(vec![7_u16; rows * to]);
                    let (values, mut expected) = (source.to_vec(), destination.to_vec());
                    for row in 0..height {
                        expected[row * to..][..width].copy_from_slice(&values[row * from..][..width]);
                    }
                    let sizes = [height, width, from, to].map(|size| size as u64);
                    machine.run(1, &[&[source.at(0), destination.at(0)], &sizes[..]].concat());
                    assert!(destination.to_vec() == expected, "{sizes:?} of {rows}x{cols}");
                }
            }
        }
    }
}

#[test]
fn a_mask_from_memory_picks_the_lanes_of_a_wider_type() {
    let shape = Shape::line(512);
    let masked = kernel([Scalar::Ptr; 3], |k, [flags, source, destination]| {
        let flags = k.dense(Scalar::Bool, flags, shape);
        let (live, stride) = (Live { mask: k.load(flags), ..k.all_of(shape) }, k.number(0_u64));
        let tile = k.load(rows(Scalar::I16, source, shape, stride, live));
        let wide = k.cast(tile, Scalar::F64);
        k.store(rows(Scalar::F64, destination, shape, stride, live), wide);
    });
    // Runs that are wholly live, wholly dead and mixed. Any byte but zero is true.
    let flag = |lane: usize| [2, 0, noise(lane) as u8 & 5][lane / 32 % 3];
    for machine in machines(&masked) {
        let (flags, source) = (Memory::new((0..512).map(flag)), Memory::new(-256..256_i16));
        let destination = Memory::new([0.5; 512]);
        machine.run(1, &[flags.at(0), source.at(0), destination.at(0)]);
        let expected = (0..512).map(|lane| if flag(lane) == 0 { 0.5 } else { lane as f64 - 256.0 });
        assert_eq!(destination.to_vec(), expected.collect::<Vec<_>>());
    }
}

#[test]
fn a_gather_skips_and_reports_an_index_out_of_range() {
    let shape = Shape::line(300);
    let gather = kernel([Scalar::Ptr; 3], |k, [indices, source, destination]| {
        let (indices, len, all) = (k.dense(Scalar::U64, indices, shape), k.number(50_u64), k.all_of(shape));
        let indices = k.load(indices);
        let (failed, mask) =
            (k.compare(Comparison::Ge, indices, len), k.compare(Comparison::Lt, indices, len));
        let fault = k.fault(Cause::IndexOutOfRange, [indices, len]);
        k.effect(Op::Report { failed, lanes: Some((shape, all)), fault });
        let (live, stride) = (Live { mask, ..all }, k.number(0_u64));
        let lanes = Some(Lanes { shape, addressing: Addressing::Indexed { indices }, live });
        let tile = k.load(Access { element: Scalar::U32, base: source, lanes });
        k.store(rows(Scalar::U32, destination, shape, stride, live), tile);
    });
    for machine in machines(&gather) {
        for bad in [None, Some(277)] {
            let index = |lane| if Some(lane) == bad { 1 << 40 } else { noise(lane) % 50 };
            let (indices, source) = (Memory::new((0..300).map(index)), Memory::new(100..150_u32));
            let destination = Memory::new([0_u32; 300]);
            machine.run(1, &[indices.at(0), source.at(0), destination.at(0)]);
            let expected = (0..300).map(|lane| if Some(lane) == bad { 0 } else { 100 + index(lane) as u32 });
            assert_eq!(destination.to_vec(), expected.collect::<Vec<_>>());
            assert_eq!(machine.fault(), bad.map(|_| (Cause::IndexOutOfRange, [1 << 40, 50])));
        }
    }
}

#[test]
#[should_panic = "misaligned access of 4 bytes"]
fn simt_catches_a_misaligned_access() {
    let (source, destination) = (bytes(64, 0), bytes(64, 0));
    let machine = machines(&plain_put(Scalar::U32, 8)).next().unwrap();
    machine.run(1, &[source.at(2), destination.at(0), 8]);
}

#[test]
fn misaligned_groups_see_each_other_in_order() {
    // Each iteration adds one in place. Only its first group may use the lane-by-lane layout.
    let shape = Shape::line(1024);
    let count_up = kernel([Scalar::Ptr, Scalar::U64], |k, [memory, rounds]| {
        let (access, lanes) = (k.dense(Scalar::U32, memory, shape), k.iota(Scalar::U32, shape, Axis::Cols));
        k.repeat(rounds, [lanes], |k, round, [carried]| {
            let (tile, step) = (k.load(access), k.cast(round, Scalar::U32));
            let raised = k.binary(BinaryOp::Add, tile, step);
            k.store(access, raised);
            k.effect(Op::Fence { ordering: Ordering::Acquire, scope: Scope::Program });
            let tile = k.load(access);
            let sum = k.binary(BinaryOp::Add, tile, carried);
            k.store(access, sum);
            [sum]
        });
    });
    for machine in machines(&count_up) {
        let memory = Memory::new([0_u32; 1025]);
        machine.run(1, &[memory.at(1), 3]);
        assert!(memory.to_vec()[1..].iter().copied().eq((0..1024).map(|lane| 4 * lane + 11)));
    }
}
