//! A block that starts after a fault writes nothing, and one that starts during a fault signals only for whole data.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use iris_compiler::ir::{AtomicOp, BinaryOp, Kernel, Ordering, Query, Scalar, Scope, Shape};

use crate::assembly::{Listing, gpus};
use crate::kernels::{kernel, one};
use crate::machine::{Memory, machines};

/// Each program fills `lanes` elements with ones, and then adds one to a counter. With no lanes it has one thread.
/// A kernel that `votes` also uses the counter's old value, so its threads cannot be muted one by one.
fn fill_and_signal(lanes: u32, votes: bool) -> Kernel {
    kernel([Scalar::Ptr; 2], |k, [data, counter]| {
        let value = k.number(1_u64);
        if lanes > 0 {
            let (program, step) = (k.query(Query::ProgramId(0)), k.number(lanes));
            let first = k.binary(BinaryOp::Mul, program, step);
            let base = k.offset(data, Scalar::U64, first);
            let tile = k.dense(Scalar::U64, base, Shape::line(lanes));
            k.store(tile, value);
        }
        let old = k.atomic(one(Scalar::U64, counter), AtomicOp::Add(value), Ordering::Release, Scope::System);
        if votes {
            let next = k.offset(counter, Scalar::U64, value);
            k.store(one(Scalar::U64, next), old);
        }
    })
}

#[test]
fn a_launch_after_a_fault_neither_writes_nor_signals() {
    for (lanes, votes) in [(0, false), (256, false), (256, true)] {
        for machine in machines(&fill_and_signal(lanes, votes)) {
            for (claim, runs) in [(0, 1), (1, 0)] {
                let (data, counter) = (Memory::new(vec![0_u64; 2 * lanes as usize]), Memory::new([0_u64; 2]));
                machine.environment.fault_claim.store(claim, Relaxed);
                machine.run(2, &[data.at(0), counter.at(0)]);
                assert_eq!(
                    counter.to_vec(),
                    [2 * runs, runs * u64::from(votes)],
                    "{lanes} lanes on {}",
                    machine.target
                );
                assert!(data.to_vec().iter().all(|&lane| lane == runs), "{}", machine.target);
            }
        }
    }
}

/// simt panics if some threads of a block leave while others reach a barrier.
#[test]
fn a_fault_while_a_voting_block_starts_stops_all_of_its_threads_or_none() {
    const LANES: usize = 256;
    const PROGRAMS: usize = 500;
    for machine in machines(&fill_and_signal(LANES as u32, true)) {
        let (data, counter) = (Memory::new(vec![0_u64; PROGRAMS * LANES]), Memory::new([0_u64; 2]));
        let (claim, is_done) = (&machine.environment.fault_claim, AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    claim.fetch_xor(1, Relaxed);
                }
            });
            let run = std::panic::AssertUnwindSafe(|| machine.run(PROGRAMS, &[data.at(0), counter.at(0)]));
            let outcome = std::panic::catch_unwind(run);
            is_done.store(true, Relaxed);
            assert!(outcome.is_ok(), "the threads diverged on {}", machine.target);
        });
        let data = data.to_vec();
        assert!(data.chunks(LANES).all(|tile| tile.iter().all(|&lane| lane == tile[0])));
        assert_eq!(counter.to_vec()[0], data.iter().sum::<u64>() / LANES as u64);
    }
}

/// The kernel's first thread sets the word of the fault itself. simt starts the threads in a shuffled order, so those
/// that start later see the fault, and the others do not.
#[test]
fn a_block_with_muted_threads_writes_only_right_values_and_signals_nobody() {
    let text = "kernel sum(%claim: ptr, %data: ptr, %counter: ptr) {
        store 1_u32 to u32 at %claim
        %numbers: u32[1024] = iota cols
        %sum: u32 = reduce.sum %numbers of [1024]
        store %sum to u32[1024] at %data
        %old: u64 = atomic.release.system add 1 on u64 at %counter
    }";
    for machine in machines(&text.parse().unwrap()) {
        let (claim, mut was_split) = (&machine.environment.fault_claim, false);
        for _ in 0..8 {
            let (data, counter) = (Memory::new([0_u32; 1024]), Memory::new([0_u64]));
            claim.store(0, Relaxed);
            machine.run(1, &[claim.as_ptr() as u64, data.at(0), counter.at(0)]);
            let data = data.to_vec();
            assert!(data.iter().all(|lane| [0, 1023 * 512].contains(lane)), "{}", machine.target);
            assert_eq!(counter.to_vec(), [0], "{}", machine.target);
            was_split |= data.iter().any(|&lane| lane != data[0]);
        }
        assert!(was_split, "no block had threads of both kinds on {}", machine.target);
    }
}

/// The store's lanes are read back by other threads, which must not find old values where muted threads skipped it.
#[test]
fn a_block_that_reads_what_it_wrote_is_not_muted() {
    let text = "kernel echo(%claim: ptr, %data: ptr, %out: ptr) {
        store 1_u32 to u32 at %claim
        store 1_u32 to u32[1024] at %data
        %ones: u32[1024] = load u32[1024] at %data
        %sum: u32 = reduce.sum %ones of [1024]
        store %sum to u32[1024] at %out
    }";
    for machine in machines(&text.parse().unwrap()) {
        let (data, out) = (Memory::new([0_u32; 1024]), Memory::new([0_u32; 1024]));
        machine.run(1, &[machine.environment.fault_claim.as_ptr() as u64, data.at(0), out.at(0)]);
        assert_eq!(out.to_vec(), [1024; 1024], "{}", machine.target);
    }
}

#[test]
fn a_kernel_that_can_be_muted_has_no_barrier_or_shared_memory_for_the_check() {
    let fill: Kernel =
        "kernel fill(%data: ptr) {\nassume multiple %data of 16\nstore 1_u8 to u8[4096] at %data\n}"
            .parse()
            .unwrap();
    for target in gpus() {
        let assembly = Listing::new(&fill, target).to_string();
        for text in ["bar.", "s_barrier", "d.shared", "t.shared", "ds_"] {
            assert!(!assembly.contains(text), "{text} on {target}:\n{assembly}");
        }
    }
}

#[test]
fn a_blocks_own_fault_keeps_the_writes_that_come_before_it() {
    let text = "kernel late(%data: ptr, %is_bad: bool) {
        assume multiple %data of 16
        store 1_u32 to u32[1024] at %data
        stop if %is_bad with zero_step
    }";
    for machine in machines(&text.parse().unwrap()) {
        let data = Memory::new([0_u32; 1024]);
        machine.run(1, &[data.at(0), 1]);
        assert!(machine.fault().is_some() && data.to_vec() == [1; 1024], "{}", machine.target);
    }
}
