//! Decides which thread of a block runs next.

use std::cell::{Cell, RefCell};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::Block;
use super::copies::Copies;
use super::matrix::{self, Registers};
use super::primitives::{Event, Primitives, Resume, Thread};

/// Room for spilled registers and for the primitives, beyond a kernel's own variables.
const STACK_MARGIN: usize = 256 << 10;

/// What shared memory holds when a program starts.
pub(super) const POISON: u8 = 0xa5;

thread_local! {
    /// Stacks of earlier launches, and their size.
    static STACKS: RefCell<(Vec<DefaultStack>, usize)> = const { RefCell::new((Vec::new(), 0)) };
    /// Carries on from launch to launch, so that each has its own order and a rerun has the same ones.
    static RANDOM: Cell<u64> = const { Cell::new(0x9e37_79b9_7f4a_7c15) };
}

/// What would be a trap or a hang on a GPU.
#[derive(Debug, thiserror::Error)]
pub(super) enum Bug {
    #[error("thread {thread} made a misaligned access of {bytes} bytes at {address:#x}")]
    Misaligned { thread: usize, address: u64, bytes: u32 },
    #[error("the threads diverged: they did not all reach the same barrier, shuffle or matrix instruction")]
    Diverged,
    #[error("thread {thread} ended with a copy into shared memory still in flight")]
    Unawaited { thread: usize },
}

/// The threads of one block, which run any number of programs.
pub(super) struct Scheduler {
    threads: Vec<Coroutine<Resume, Event, ()>>,
    warp: usize,
    shared: Vec<u128>,
    /// One of each for each thread, which holds a pointer to it.
    registers: Vec<Registers>,
    copies: Vec<Copies>,
    ready: Vec<usize>,
    /// The word and the mask that each thread brought to its shuffle.
    offered: Vec<(u32, u32)>,
    received: Vec<u32>,
    warps: Vec<Meeting>,
    random: u64,
}

/// Threads that wait at one place for the rest.
#[derive(Clone, Copy, Default)]
struct Meeting {
    site: u32,
    arrived: usize,
}

impl Meeting {
    /// Whether the thread is the last of `expected`, which ends the meeting.
    fn arrive(&mut self, site: u32, expected: usize) -> Result<bool, Bug> {
        if self.arrived > 0 && self.site != site {
            return Err(Bug::Diverged);
        }
        *self = Self { site, arrived: (self.arrived + 1) % expected };
        Ok(self.arrived == 0)
    }
}

impl Scheduler {
    pub fn new(
        block: Block,
        grid: [u32; 3],
        primitives: Primitives,
        kernel: impl Fn(&Thread) + Copy + 'static,
    ) -> Self {
        let mut shared = vec![0_u128; block.shared_bytes.div_ceil(size_of::<u128>())];
        let window = shared.as_mut_ptr().cast();
        let count = block.threads as usize;
        let (mut registers, mut copies) = (vec![Registers::default(); count], vec![Copies::default(); count]);
        let (first_registers, first_copies) = (registers.as_mut_ptr(), copies.as_mut_ptr());
        let spawn = |index| {
            let (registers, copies) =
                (first_registers.wrapping_add(index as usize), first_copies.wrapping_add(index as usize));
            let body = move |yielder: &Yielder<Resume, Event>, Resume { program, .. }| {
                let mut thread =
                    Thread { index, program, grid, shared: window, registers, primitives, copies, yielder };
                loop {
                    kernel(&thread);
                    thread.program = thread.suspend(Event::Finished).program;
                }
            };
            Coroutine::with_stack(take_stack(block.scratch_bytes), body)
        };
        Self {
            threads: (0..block.threads).map(spawn).collect(),
            warp: block.warp as usize,
            shared,
            registers,
            copies,
            ready: Vec::with_capacity(count),
            offered: vec![(0, 0); count],
            received: vec![0; count],
            warps: vec![Meeting::default(); block.threads.div_ceil(block.warp) as usize],
            random: RANDOM.get(),
        }
    }

    pub fn run_program(&mut self, program: [u32; 3]) -> Result<(), Bug> {
        let count = self.threads.len();
        // SAFETY: in bounds, and through the pointer that the threads hold, none of which is running.
        unsafe { self.shared.as_mut_ptr().write_bytes(POISON, self.shared.len()) };
        self.ready.extend(0..count);
        let (mut barrier, mut finished) = (Meeting::default(), 0);
        while let Some(thread) = self.draw() {
            let resume = Resume { program, word: self.received[thread] };
            match self.threads[thread].resume(resume) {
                CoroutineResult::Yield(Event::Barrier { site }) => {
                    if barrier.arrive(site, count)? {
                        self.ready.extend(0..count);
                    }
                }
                CoroutineResult::Yield(Event::Shuffle { site, word, mask }) => {
                    self.offered[thread] = (word, mask);
                    if self.warps[thread / self.warp].arrive(site, self.warp)? {
                        self.exchange(thread - thread % self.warp);
                    }
                }
                CoroutineResult::Yield(Event::Matrix { site, instruction }) => {
                    if self.warps[thread / self.warp].arrive(site, self.warp)? {
                        let first = thread - thread % self.warp;
                        // SAFETY: the registers of this warp's threads, which are all suspended. The lowering gives
                        // a load addresses in shared memory.
                        unsafe {
                            let warp = std::slice::from_raw_parts_mut(
                                self.registers.as_mut_ptr().add(first),
                                self.warp,
                            );
                            matrix::execute(instruction, warp);
                        }
                        self.ready.extend(first..first + self.warp);
                    }
                }
                CoroutineResult::Yield(Event::Polling) => self.ready.push(thread),
                CoroutineResult::Yield(Event::Misaligned { address, bytes }) => {
                    return Err(Bug::Misaligned { thread, address, bytes });
                }
                CoroutineResult::Yield(Event::Finished) | CoroutineResult::Return(()) => {
                    // SAFETY: in bounds, and its thread is not running.
                    if !unsafe { &*self.copies.as_ptr().add(thread) }.is_empty() {
                        return Err(Bug::Unawaited { thread });
                    }
                    finished += 1;
                }
            }
        }
        if finished == count { Ok(()) } else { Err(Bug::Diverged) }
    }

    /// Completes the shuffle of the warp that starts at thread `first`.
    fn exchange(&mut self, first: usize) {
        for lane in 0..self.warp {
            let source = (lane ^ self.offered[first + lane].1 as usize) % self.warp;
            self.received[first + lane] = self.offered[first + source].0;
            self.ready.push(first + lane);
        }
    }

    /// Takes a ready thread at random, by Knuth's linear congruential generator.
    fn draw(&mut self) -> Option<usize> {
        if self.ready.is_empty() {
            return None;
        }
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some(self.ready.swap_remove((((self.random >> 32) * self.ready.len() as u64) >> 32) as usize))
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        RANDOM.set(self.random);
        STACKS.with_borrow_mut(|(stacks, _)| {
            for mut thread in self.threads.drain(..) {
                // SAFETY: neither generated code nor the body of a thread owns anything that must be dropped.
                unsafe { thread.force_reset() };
                stacks.push(thread.into_stack());
            }
        });
    }
}

fn take_stack(scratch_bytes: usize) -> DefaultStack {
    let needed = (2 * scratch_bytes + STACK_MARGIN).next_power_of_two();
    STACKS.with_borrow_mut(|(stacks, size)| {
        if *size < needed {
            stacks.clear();
            *size = needed;
        }
        stacks.pop().unwrap_or_else(|| {
            DefaultStack::new(*size).expect("no memory is left for the stack of a simt thread")
        })
    })
}
