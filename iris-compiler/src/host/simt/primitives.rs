//! The host functions that simt code calls in place of GPU instructions.

use std::cell::RefCell;
use std::time::Duration;

use corosensei::Yielder;

use super::copies::{self, Copies};
use super::hopper::{self, Misuse};
use super::matrix::{MatrixOp, Registers};
use crate::matrix::{MatrixInstruction, MatrixLoad};

/// One thread's state, which generated code reads in place of a GPU's special registers.
#[repr(C)]
pub(crate) struct Thread {
    pub index: u32,
    pub program: [u32; 3],
    pub grid: [u32; 3],
    pub shared: *mut u8,
    /// The operands and the result of its matrix instructions.
    pub registers: *mut Registers,
    pub primitives: Primitives,
    pub(super) copies: *mut Copies,
    pub(super) hopper: *const RefCell<hopper::State>,
    pub(super) yielder: *const Yielder<Resume, Event>,
}

/// The functions that generated code calls. A `site` numbers a call in the kernel, so that divergence can be detected.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Primitives {
    pub barrier: extern "C" fn(&Thread, site: u32),
    pub barrier_among: extern "C" fn(&Thread, site: u32, id: u32, threads: u32),
    /// Gives the `word` of the warp's thread whose index differs from this one's by the bits of `mask`.
    pub shuffle: extern "C" fn(&Thread, site: u32, word: u32, mask: u32) -> u32,
    pub matrix: extern "C" fn(&Thread, site: u32, MatrixInstruction),
    pub load_matrix: extern "C" fn(&Thread, site: u32, MatrixLoad),
    pub copy_async: unsafe extern "C" fn(&Thread, to: *mut u8, from: *const u8, bytes: u32),
    pub commit_copies: extern "C" fn(&Thread),
    pub await_copies: extern "C" fn(&Thread, latest: u32),
    pub approx_exp2: extern "C" fn(&Thread, f32) -> f32,
    /// The monotonic clock, in nanoseconds.
    pub clock: extern "C" fn(&Thread) -> u64,
    pub back_off: extern "C" fn(&Thread, polls: u32),
    /// Reports a misaligned access, and never returns.
    pub misaligned: extern "C" fn(&Thread, address: u64, bytes: u32),
    pub hopper: hopper::Primitives,
}

/// Why a thread yields to the scheduler.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Barrier {
        site: u32,
    },
    BarrierAmong {
        site: u32,
        id: u32,
        threads: u32,
    },
    Shuffle {
        site: u32,
        word: u32,
        mask: u32,
    },
    Matrix {
        site: u32,
        instruction: MatrixOp,
    },
    Polling,
    Misaligned {
        address: u64,
        bytes: u32,
    },
    /// The thread waits for an mbarrier.
    Asleep,
    Misused(Misuse),
    Finished,
}

/// What a thread is told when it runs again.
#[derive(Clone, Copy, Default)]
pub(super) struct Resume {
    pub program: [u32; 3],
    /// The result of its shuffle.
    pub word: u32,
}

impl Primitives {
    pub const HOST: Self = Self {
        barrier,
        barrier_among,
        shuffle,
        matrix,
        load_matrix,
        copy_async: copies::start,
        commit_copies: copies::commit,
        await_copies: copies::wait,
        approx_exp2,
        clock,
        back_off,
        misaligned,
        hopper: hopper::Primitives::HOST,
    };
}

impl Thread {
    pub(super) fn suspend(&self, event: Event) -> Resume {
        // SAFETY: a thread lives on its coroutine's stack, which the yielder outlives.
        unsafe { &*self.yielder }.suspend(event)
    }
}

extern "C" fn barrier(thread: &Thread, site: u32) {
    thread.suspend(Event::Barrier { site });
}

extern "C" fn barrier_among(thread: &Thread, site: u32, id: u32, threads: u32) {
    thread.suspend(Event::BarrierAmong { site, id, threads });
}

extern "C" fn shuffle(thread: &Thread, site: u32, word: u32, mask: u32) -> u32 {
    thread.suspend(Event::Shuffle { site, word, mask }).word
}

extern "C" fn matrix(thread: &Thread, site: u32, instruction: MatrixInstruction) {
    thread.suspend(Event::Matrix { site, instruction: MatrixOp::Multiply(instruction) });
}

extern "C" fn load_matrix(thread: &Thread, site: u32, instruction: MatrixLoad) {
    thread.suspend(Event::Matrix { site, instruction: MatrixOp::Load(instruction) });
}

/// Flushes a subnormal result to zero, as the GPUs' instructions do.
extern "C" fn approx_exp2(_: &Thread, x: f32) -> f32 {
    let power = x.exp2();
    if power.is_subnormal() { 0.0 } else { power }
}

extern "C" fn clock(_: &Thread) -> u64 {
    iris_base::monotonic_ns()
}

/// Yields to other ranks more often than to this block's other threads, so that a peer can observe unfinished work.
extern "C" fn back_off(thread: &Thread, polls: u32) {
    const POLLS_PER_TURN: u32 = 8;
    const POLLS_BEFORE_SLEEP: u32 = 256;
    if polls < POLLS_BEFORE_SLEEP {
        std::thread::yield_now();
    } else {
        std::thread::sleep(Duration::from_micros(50));
    }
    if polls % POLLS_PER_TURN == POLLS_PER_TURN - 1 {
        thread.suspend(Event::Polling);
    }
}

extern "C" fn misaligned(thread: &Thread, address: u64, bytes: u32) {
    thread.suspend(Event::Misaligned { address, bytes });
}
