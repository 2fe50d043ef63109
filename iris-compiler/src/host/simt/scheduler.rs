//! Decides which thread of a block runs next.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::slice::from_raw_parts_mut;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};

use super::Block;
use super::copies::Copies;
use super::hopper::{self, Misuse};
use super::matrix::{self, Registers};
use super::primitives::{Event, Primitives, Resume, Thread};

/// Room for spilled registers and for the primitives, beyond a kernel's own variables.
const STACK_MARGIN: usize = 256 << 10;

/// How many barriers a block of NVIDIA's has.
const NUMBERED_BARRIERS: usize = 16;

/// What shared memory holds when a program starts.
pub(super) const POISON: u8 = 0xa5;

thread_local! {
    /// Stacks of earlier launches, and their size.
    static STACKS: RefCell<(Vec<DefaultStack>, usize)> = const { RefCell::new((Vec::new(), 0)) };
    /// The random generator's state. It persists, so that launches get different orders but a rerun repeats them.
    static RANDOM: Cell<u64> = const { Cell::new(0x9e37_79b9_7f4a_7c15) };
}

/// A mistake in generated code that would trap or hang on a GPU.
#[derive(Debug, thiserror::Error)]
pub(super) enum Bug {
    #[error("thread {thread} made a misaligned access of {bytes} bytes at {address:#x}")]
    Misaligned { thread: usize, address: u64, bytes: u32 },
    #[error("the threads diverged: they did not all reach the same barrier, shuffle or matrix instruction")]
    Diverged,
    #[error("thread {thread} ended with a copy into shared memory still in flight")]
    Unawaited { thread: usize },
    #[error("the block ended with a bulk copy or a `wgmma` still in flight")]
    Unfinished,
    #[error("threads wait for an mbarrier that nothing will complete")]
    Deadlock,
    #[error("thread {thread} {misuse}")]
    Misused { thread: usize, misuse: Misuse },
}

/// The threads of one block, which run any number of programs.
pub(super) struct Scheduler {
    threads: Vec<Coroutine<Resume, Event, ()>>,
    warp: usize,
    shared: Vec<u128>,
    /// Each thread's registers and pending copies. The thread holds pointers to its own.
    registers: Vec<Registers>,
    copies: Vec<Copies>,
    /// Every thread holds a pointer to it.
    hopper: Rc<RefCell<hopper::State>>,
    ready: Vec<usize>,
    /// The threads that wait for an mbarrier.
    asleep: Vec<usize>,
    /// The word and the mask that each thread passed to its shuffle.
    offered: Vec<(u32, u32)>,
    received: Vec<u32>,
    warps: Vec<Rendezvous>,
    /// The threads that wait at each numbered barrier.
    barriers: [Vec<usize>; NUMBERED_BARRIERS],
    random: u64,
}

/// The threads that have reached one barrier, shuffle or matrix instruction, and wait there for the rest.
#[derive(Clone, Copy, Default)]
struct Rendezvous {
    site: u32,
    arrived: usize,
}

impl Rendezvous {
    /// Counts one arrival, and returns whether it is the last of the `expected` threads.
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
        let hopper = Rc::new(RefCell::new(hopper::State::new(count, block.shared_bytes)));
        let state = Rc::as_ptr(&hopper);
        let spawn = |index| {
            let (registers, copies) =
                (first_registers.wrapping_add(index as usize), first_copies.wrapping_add(index as usize));
            let body = move |yielder: &Yielder<Resume, Event>, Resume { program, .. }| {
                let mut thread = Thread {
                    index,
                    program,
                    grid,
                    shared: window,
                    registers,
                    primitives,
                    copies,
                    hopper: state,
                    yielder,
                };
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
            hopper,
            asleep: Vec::new(),
            ready: Vec::with_capacity(count),
            offered: vec![(0, 0); count],
            received: vec![0; count],
            warps: vec![Rendezvous::default(); block.threads.div_ceil(block.warp) as usize],
            barriers: Default::default(),
            random: RANDOM.get(),
        }
    }

    pub fn run_program(&mut self, program: [u32; 3]) -> Result<(), Bug> {
        let count = self.threads.len();
        // SAFETY: in bounds, and through the pointer that the threads hold, none of which is running.
        unsafe { self.shared.as_mut_ptr().write_bytes(POISON, self.shared.len()) };
        self.ready.extend(0..count);
        let (mut barrier, mut finished, mut has_progressed) = (Rendezvous::default(), 0, true);
        while let Some(thread) = self.draw().or_else(|| self.time_out(&mut has_progressed)) {
            let resume = Resume { program, word: self.received[thread] };
            let event = self.threads[thread].resume(resume).as_yield().unwrap_or(Event::Finished);
            has_progressed |= !matches!(event, Event::Asleep);
            if std::mem::take(&mut self.hopper.borrow_mut().has_news) {
                self.ready.append(&mut self.asleep);
            }
            let (warp, first) = (thread / self.warp, thread - thread % self.warp);
            match event {
                Event::Barrier { site } => {
                    if barrier.arrive(site, count)? {
                        self.ready.extend(0..count);
                    }
                }
                Event::BarrierAmong { site, id, threads } => {
                    // Warps may reach the barrier at different sites, but the threads of one warp may not.
                    self.warps[warp].arrive(site, self.warp)?;
                    let waiting = &mut self.barriers[id as usize];
                    waiting.push(thread);
                    if waiting.len() == threads as usize {
                        self.ready.append(waiting);
                    }
                }
                Event::Shuffle { site, word, mask } => {
                    self.offered[thread] = (word, mask);
                    if self.warps[warp].arrive(site, self.warp)? {
                        self.exchange(first);
                    }
                }
                Event::Matrix { site, instruction } => {
                    if self.warps[warp].arrive(site, self.warp)? {
                        let registers = self.registers.as_mut_ptr().wrapping_add(first);
                        // SAFETY: these are the registers of this warp's threads, which are all suspended. The
                        // lowering passes `ldmatrix` addresses in shared memory.
                        unsafe { matrix::execute(instruction, from_raw_parts_mut(registers, self.warp)) };
                        self.ready.extend(first..first + self.warp);
                    }
                }
                Event::Asleep => self.asleep.push(thread),
                Event::Misused(misuse) => return Err(Bug::Misused { thread, misuse }),
                Event::Polling => self.ready.push(thread),
                Event::Misaligned { address, bytes } => {
                    return Err(Bug::Misaligned { thread, address, bytes });
                }
                // SAFETY: in bounds, and the thread is not running.
                Event::Finished if unsafe { &*self.copies.as_ptr().add(thread) }.is_empty() => finished += 1,
                Event::Finished => return Err(Bug::Unawaited { thread }),
            }
        }
        if finished < count {
            return Err(if self.asleep.is_empty() { Bug::Diverged } else { Bug::Deadlock });
        }
        self.hopper.borrow_mut().finish().then_some(()).ok_or(Bug::Unfinished)
    }

    /// Ends the waits for mbarriers when no thread can run, and draws one of those threads. If all of them only went
    /// back to sleep the last time, that is a deadlock.
    fn time_out(&mut self, has_progressed: &mut bool) -> Option<usize> {
        if std::mem::take(has_progressed) {
            self.ready.append(&mut self.asleep);
        }
        self.draw()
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
