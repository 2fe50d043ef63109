//! Tests that simt catches mistakes: with a barrier removed or an instruction changed, a correct kernel must fail.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::{Block, Primitives, SimtEntry, Thread};
use crate::abi::{Environment, Status};
use crate::host::library::Library;
use crate::ir::*;
use crate::matrix::{MatrixInstruction, MatrixLoad};
use crate::{Compiler, Target, Warp};

/// Too large for one warp to reduce.
const TILE: Shape = Shape::line(4096);

#[repr(C, align(16))]
struct Memory {
    tile: [AtomicU32; TILE.cols as usize],
    flag: AtomicU32,
    reply: AtomicU32,
}

thread_local! {
    static MEMORY: Memory = const {
        Memory { tile: [const { AtomicU32::new(0) }; _], flag: AtomicU32::new(0), reply: AtomicU32::new(0) }
    };
    static FIRST_BARRIER: Cell<Option<u32>> = const { Cell::new(None) };
    /// The lanes that were not written yet when the reader saw the flag.
    static STALE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs one program of a kernel whose parameters are the fields of [`MEMORY`].
fn run(primitives: Primitives, warp: Warp, body: impl FnOnce(&mut Builder, [Access; 3])) {
    let mut k = Builder::new("test", Location { file: file!().into(), line: line!() });
    let [one, cols] = [1, TILE.cols].map(|number| k.constant(u64::from(number)));
    let live = Live { rows: one, cols, mask: k.constant(true) };
    let lanes = Lanes { shape: TILE, addressing: Addressing::Rows { stride: cols }, live };
    let places = [Some(lanes), None, None].map(|lanes| Access {
        element: Scalar::U32,
        base: k.param("p", Scalar::Ptr),
        lanes,
    });
    body(&mut k, places);

    let compiled = Compiler::default().compile(&k.finish(), Target::Simt(warp)).unwrap();
    let (scratch_bytes, shared_bytes) = (compiled.scratch_bytes, compiled.shared_bytes);
    let block = Block { threads: compiled.threads, warp: warp.width(), scratch_bytes, shared_bytes };
    let status = Status::default();
    FIRST_BARRIER.set(None);
    MEMORY.with(|memory| {
        let words = [&memory.tile[0], &memory.flag, &memory.reply];
        memory.tile.iter().chain(words).for_each(|word| word.store(0, Relaxed));
        let mut environment = Environment::zeroed();
        (environment.timeout_ns, environment.status) = (u64::MAX, &raw const status as u64);
        // SAFETY: the compiler made the code, and the arguments suit it.
        unsafe {
            let library = Library::load(&compiled.code, None).unwrap();
            let (entry, args) =
                (library.symbol(&compiled.entry).unwrap(), words.map(|word| word.as_ptr() as u64));
            let entry = std::mem::transmute::<*mut std::ffi::c_void, SimtEntry>(entry);
            super::run(primitives, entry, block, &environment, &args, [1; 3], 0..1);
        }
    });
}

/// Stores a tile, releases the flag and waits for a reply. Gives the number of stale lanes that the reader saw.
fn stale_lanes(barrier: extern "C" fn(&Thread, u32), warp: Warp) -> usize {
    /// Another rank, which runs as soon as the writer waits.
    extern "C" fn reader(_: &Thread, _: u32) {
        MEMORY.with(|memory| {
            if memory.flag.load(Relaxed) == 1 {
                STALE.set(Some(memory.tile.iter().filter(|lane| lane.load(Relaxed) == 0).count()));
                memory.reply.store(1, Relaxed);
            }
        });
    }
    run(Primitives { barrier, back_off: reader, ..Primitives::HOST }, warp, |k, [tile, flag, reply]| {
        let (value, scope) = (k.constant(Constant::new(Scalar::U32, 1)), Scope::System);
        k.effect(Op::Store { access: tile, value, cache: StoreCache::Default });
        k.effect(Op::Atomic { access: flag, op: AtomicOp::Store(value), ordering: Ordering::Release, scope });
        let timeout = k.fault_site(Cause::Timeout);
        k.value(
            Op::Wait { address: reply.base, until: Comparison::Eq.into(), value, scope, timeout },
            Scalar::U32,
        );
    });
    STALE.take().unwrap()
}

/// Sums the cubes of the numbers of a tile's lanes, in which errors do not cancel, and tells whether every thread got the right sum.
fn sum_is_right(primitives: Primitives, warp: Warp) -> bool {
    run(primitives, warp, |k, [access, ..]| {
        let (live, numbers) = (access.lanes.unwrap().live, Type { scalar: Scalar::U32, shape: Some(TILE) });
        let number = k.value(Op::Iota(Axis::Cols), numbers);
        let square = k.binary(BinaryOp::Mul, number, number);
        let tile = k.binary(BinaryOp::Mul, square, number);
        let value = k.value(
            Op::Reduce { reduction: Reduction::Sum, along: None, tile, shape: TILE, live },
            Scalar::U32,
        );
        k.effect(Op::Store { access, value, cache: StoreCache::Default });
    });
    let right = (0..TILE.cols).fold(0_u32, |sum, number| sum.wrapping_add(number.wrapping_pow(3)));
    MEMORY.with(|memory| memory.tile.iter().all(|lane| lane.load(Relaxed) == right))
}

/// Whether it is the first barrier that the program reached in the kernel's body.
fn is_first_barrier(site: u32) -> bool {
    /// Before the body, the threads agree on whether the rank has faulted.
    const FAULT_CHECK: u32 = 0;
    FIRST_BARRIER.set(FIRST_BARRIER.get().or((site != FAULT_CHECK).then_some(site)));
    FIRST_BARRIER.get() == Some(site)
}

extern "C" fn all_but_the_first_barrier(thread: &Thread, site: u32) {
    if !is_first_barrier(site) {
        (Primitives::HOST.barrier)(thread, site);
    }
}

#[test]
fn without_the_barrier_before_a_release_a_reader_sees_stale_data() {
    for &warp in Warp::ALL {
        assert_eq!(stale_lanes(Primitives::HOST.barrier, warp), 0);
        assert_ne!(stale_lanes(all_but_the_first_barrier, warp), 0);
    }
}

#[test]
fn with_a_broken_shuffle_or_barrier_a_reduction_is_wrong() {
    /// As if every warp had half its threads.
    extern "C" fn shuffle(thread: &Thread, site: u32, word: u32, mask: u32) -> u32 {
        (Primitives::HOST.shuffle)(thread, site, word, mask % 16)
    }
    for &warp in Warp::ALL {
        assert!(sum_is_right(Primitives::HOST, warp));
        assert!(!sum_is_right(Primitives { shuffle, ..Primitives::HOST }, warp));
        assert!(!sum_is_right(Primitives { barrier: all_but_the_first_barrier, ..Primitives::HOST }, warp));
    }
}

#[test]
#[should_panic = "the threads diverged"]
fn a_barrier_that_one_thread_skips_is_caught() {
    extern "C" fn barrier(thread: &Thread, site: u32) {
        if !(is_first_barrier(site) && thread.index == 77) {
            (Primitives::HOST.barrier)(thread, site);
        }
    }
    sum_is_right(Primitives { barrier, ..Primitives::HOST }, Warp::W32);
}

/// Multiplies two matrices of 32 by 32 small integers, and tells whether the product is right.
fn product_is_right(primitives: Primitives, warp: Warp, element: Scalar) -> bool {
    const SIDE: u32 = 32;
    let lane = |salt: u32, number: u32| ((number + salt).wrapping_mul(0x9e37_79b9) >> 29) as f32;
    let factors = [0, 77].map(|salt| {
        let bytes = |x: f32| match element {
            Scalar::F16 => half::f16::from_f32(x).to_le_bytes().to_vec(),
            Scalar::BF16 => half::bf16::from_f32(x).to_le_bytes().to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        let bytes: Vec<u8> = (0..SIDE * SIDE).flat_map(|number| bytes(lane(salt, number))).collect();
        Vec::from_iter(bytes.as_chunks().0.iter().map(|&chunk| u128::from_le_bytes(chunk)))
    });
    run(primitives, warp, |k, [out, ..]| {
        let (shape, side) = (Shape { rows: SIDE, cols: SIDE }, k.constant(u64::from(SIDE)));
        let live = Live { rows: side, cols: side, mask: k.constant(true) };
        let lanes = Some(Lanes { shape, addressing: Addressing::Rows { stride: side }, live });
        let [a, b] = factors.each_ref().map(|factor| {
            let base = k.constant(Constant::new(Scalar::Ptr, factor.as_ptr() as u128));
            let load = Op::Load { access: Access { element, base, lanes }, cache: LoadCache::Default };
            let tile = k.value(load, Type { scalar: element, shape: Some(shape) });
            Factor { source: Source::Tile(tile), shape, rows: side, cols: side, is_transposed: false }
        });
        let acc = k.constant(Constant::new(Scalar::F32, 0));
        let value =
            k.value(Op::Dot(Dot { element, a, b, acc }), Type { scalar: Scalar::F32, shape: Some(shape) });
        let access = Access { element: Scalar::F32, lanes, ..out };
        k.effect(Op::Store { access, value, cache: StoreCache::Default });
    });
    let sum =
        |i: u32| (0..SIDE).map(|k| lane(0, i / SIDE * SIDE + k) * lane(77, k * SIDE + i % SIDE)).sum::<f32>();
    MEMORY.with(|memory| {
        memory.tile.iter().zip(0..SIDE * SIDE).all(|(got, i)| got.load(Relaxed) == sum(i).to_bits())
    })
}

/// As if the lowering had two registers of one operand the wrong way round: 0 is A, 1 is B, and 2 the result.
extern "C" fn with_registers_swapped<const OPERAND: usize>(
    thread: &Thread,
    site: u32,
    instruction: MatrixInstruction,
) {
    let swap = |operand: usize| {
        // SAFETY: they are this thread's, and it is running.
        let registers = unsafe { &mut *thread.registers };
        if operand == OPERAND {
            [&mut registers.a, &mut registers.b, &mut registers.d][operand].swap(0, 1);
        }
    };
    (0..3).for_each(swap);
    (Primitives::HOST.matrix)(thread, site, instruction);
    swap(2);
}

#[test]
fn with_another_layout_of_any_fragment_a_product_is_wrong() {
    for (warp, element) in [(Warp::W32, Scalar::F16), (Warp::W64, Scalar::F16), (Warp::W64, Scalar::BF16)] {
        assert!(product_is_right(Primitives::HOST, warp, element));
        for matrix in [with_registers_swapped::<0>, with_registers_swapped::<1>, with_registers_swapped::<2>]
        {
            assert!(!product_is_right(Primitives { matrix, ..Primitives::HOST }, warp, element));
        }
    }
}

#[test]
fn without_the_transposing_load_a_product_is_wrong() {
    extern "C" fn load_matrix(thread: &Thread, site: u32, _: MatrixLoad) {
        (Primitives::HOST.load_matrix)(thread, site, MatrixLoad::LdMatrix);
    }
    assert!(!product_is_right(Primitives { load_matrix, ..Primitives::HOST }, Warp::W32, Scalar::BF16));
}

#[test]
#[should_panic = "still in flight"]
fn a_copy_that_nothing_waits_for_is_caught() {
    extern "C" fn await_copies(thread: &Thread, latest: u32) {
        (Primitives::HOST.await_copies)(thread, latest + 1);
    }
    product_is_right(Primitives { await_copies, ..Primitives::HOST }, Warp::W32, Scalar::F32);
}

#[test]
fn no_two_rows_of_a_matrix_load_share_a_bank() {
    thread_local! {
        /// For each load, and each eight threads that bring one matrix's rows, the banks of those rows.
        static BANKS: RefCell<HashMap<(u32, u32), HashSet<usize>>> = RefCell::default();
    }
    extern "C" fn load_matrix(thread: &Thread, site: u32, instruction: MatrixLoad) {
        // SAFETY: they are this thread's, and it is running.
        let bank = unsafe { (*thread.registers).row } % 128;
        BANKS.with_borrow_mut(|banks| banks.entry((site, thread.index / 8)).or_default().insert(bank));
        (Primitives::HOST.load_matrix)(thread, site, instruction);
    }
    assert!(product_is_right(Primitives { load_matrix, ..Primitives::HOST }, Warp::W32, Scalar::BF16));
    let banks = BANKS.take();
    assert!(!banks.is_empty() && banks.values().all(|banks| banks.len() == 8), "{banks:?}");
}
