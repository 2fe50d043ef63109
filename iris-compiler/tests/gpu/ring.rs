//! The ring of log records, which kernels write in host memory.

use std::mem::offset_of;

use iris_compiler::abi::Environment;
use iris_compiler::instrument::{Field, RING_BYTES, Reader, RingMemory, append};
use iris_compiler::ir::{Axis, Kernel, Query, Scalar, Shape};
use iris_compiler::{Sm, Target, Warp};
use virtual_gpu::{Arch, Launch};

use crate::assembly::{Listing, NVIDIA};
use crate::kernels::kernel;
use crate::machine::Machine;

/// Each program writes one record, which holds its number `fields` times.
fn writer(fields: usize) -> Kernel {
    kernel([], |k, []| {
        let program = k.query(Query::ProgramId(0));
        append(k, 1, &vec![Field::Scalar(program); fields]);
    })
}

/// Only the system scope reaches host memory.
#[test]
fn a_record_needs_no_atomic_update_of_host_memory() {
    for target in NVIDIA {
        let listing = Listing::new(&writer(1), target);
        let is_update = |line: &&String| line.starts_with("atom.") || line.starts_with("red.");
        let updates: Vec<_> = listing.0.iter().filter(is_update).collect();
        assert!(!updates.is_empty() && updates.iter().all(|line| line.contains(".gpu.")), "{listing}");
    }
}

#[test]
fn each_record_is_read_or_counted_as_dropped_while_writers_and_the_reader_race() {
    const WRITERS: usize = 3;
    const PROGRAMS: usize = 20_000;
    const FIELDS: usize = 60;
    // SAFETY: a ring holds only integers, and starts as zeros.
    let ring = unsafe { Box::<RingMemory>::new_zeroed().assume_init() };
    let mut machine = Machine::new(&writer(FIELDS), Target::Simt(Warp::W32));
    machine.environment.ring = &raw const *ring as u64;
    let (mut reader, mut read, mut dropped) = (Reader::default(), 0, 0);
    let mut drain = || {
        dropped += reader.drain(&ring, |mut record| {
            let program = u128::from(record.program()[0]);
            assert!((0..FIELDS).all(|_| record.scalar(Scalar::U64) == program), "a record is torn");
            assert!(!ring.is_quiet(), "another thread could overtake this reader");
            read += 1;
        });
    };
    for reads_meanwhile in [false, true] {
        std::thread::scope(|scope| {
            let writers = [(); WRITERS].map(|()| scope.spawn(|| machine.run(PROGRAMS, &[])));
            while reads_meanwhile && !writers.iter().all(|writer| writer.is_finished()) {
                drain();
            }
        });
        drain();
        assert!(ring.is_quiet());
    }
    assert!(read > 0 && dropped > 0);
    assert_eq!(read + dropped, (2 * WRITERS * PROGRAMS) as u64);
}

#[test]
fn the_host_gets_the_total_of_drops_from_the_virtual_gpu() {
    const PROGRAMS: u32 = 12;
    /// A count of claimed words that leaves no room for any record.
    const FULL: u64 = 1 << 40;
    // With a tile a block has several warps, which must agree on when the total is final.
    let writer = kernel([], |k, []| {
        let shape = Shape::line(1024);
        let (value, live) = (k.iota(Scalar::U32, shape, Axis::Cols), k.all_of(shape));
        append(k, 1, &[Field::Tile { value, shape, live }]);
    });
    let compiled = crate::common::compiler().compile(&writer, Target::Nvidia(Sm::Sm80)).unwrap();
    let module = virtual_gpu::Module::parse(str::from_utf8(&compiled.code).unwrap()).unwrap();
    for seed in 0..4 {
        let mut gpu = virtual_gpu::Machine::new(Arch::SM_80, seed);
        let (address, environment) =
            (gpu.upload(&vec![0; RING_BYTES]), gpu.upload(&vec![0; size_of::<Environment>()]));
        gpu.write(environment + offset_of!(Environment, ring) as u64, &address.to_le_bytes());
        gpu.write(environment + offset_of!(Environment, ring_counters) as u64, &FULL.to_le_bytes());
        let launch = Launch {
            grid: [PROGRAMS, 1, 1],
            block: [compiled.threads, 1, 1],
            shared_bytes: 0,
            arguments: vec![environment],
        };
        gpu.run(module.kernel(&compiled.entry).unwrap(), launch).unwrap();

        let mut ring = Box::<RingMemory>::new_uninit();
        // SAFETY: the copy fills the ring, which holds only integers.
        let ring = unsafe {
            ring.as_mut_ptr().cast::<u8>().copy_from(gpu.download(address, RING_BYTES).as_ptr(), RING_BYTES);
            ring.assume_init()
        };
        let dropped = Reader::default().drain(&ring, |_| panic!("a full ring took a record"));
        assert_eq!(dropped, u64::from(PROGRAMS), "with seed {seed}");
    }
}
