//! One launch: its shape, its arguments, and what it has counted.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::Depth;
use crate::arch::{MAX_BLOCK_THREADS, MAX_GRID, Resources};
use crate::{Arch, Error, Kernel};

/// What a launch gives a kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The blocks along each axis.
    pub grid: [u32; 3],
    /// The threads of a block along each axis.
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// Each parameter, in the low bytes of a word. A parameter of more than 8 bytes takes as many words as it needs.
    pub arguments: Vec<u64>,
}

/// What one launch did. Each thread is counted separately, and so is each poll of a wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The instructions executed, including those that a predicate turned off.
    pub instructions: u64,
    /// How often a block passed a barrier.
    pub barriers: u64,
    /// The fences of system scope. A release of that scope counts too, since it needs a fence.
    pub system_fences: u64,
    /// The bytes that went from one GPU to another, by source and destination. A load's bytes go to the GPU that loads.
    pub link_bytes: BTreeMap<(usize, usize), u64>,
}

/// A launch that a card would accept.
#[derive(Clone)]
pub struct Grid {
    pub kernel: Arc<Kernel>,
    pub launch: Launch,
    /// The contents of the parameter space.
    pub parameters: Vec<u8>,
    pub needs: Resources,
    /// Whether its blocks must all be resident at once.
    pub is_cooperative: bool,
    /// The driver's context. Contexts get time slices, so each has all the multiprocessors to itself.
    pub context: usize,
    pub counts: Counts,
    /// If the launch is traced, the depth at which its blocks start.
    pub start: Option<Depth>,
    /// The depth at which its finished blocks have ended.
    pub end: Depth,
    /// The launcher sets this to `end` once it has handled the end of the kernel.
    pub done: Arc<OnceLock<Depth>>,
}

impl Grid {
    pub fn new(kernel: Arc<Kernel>, launch: Launch, arch: Arch) -> Result<Self, Error> {
        let Launch { grid, block, shared_bytes, ref arguments } = launch;
        let refuse = |problem: String| Err(Error::Launch(format!("kernel `{}`: {problem}", kernel.name)));
        let threads = block.into_iter().fold(1, u32::saturating_mul);
        if !kernel.target.runs_on(arch.capability()) {
            return refuse(format!("it is for {}, and the GPU is sm_{}", kernel.target, arch.capability()));
        }
        if !grid.iter().zip(MAX_GRID).all(|(size, max)| (1..=max).contains(size)) {
            return refuse(format!("no grid has the size {grid:?}"));
        }
        let is_allowed = (1..=kernel.max_threads.unwrap_or(MAX_BLOCK_THREADS)).contains(&threads);
        if !is_allowed || kernel.required_block.is_some_and(|required| required != block) {
            return refuse(format!("its blocks cannot have the size {block:?}"));
        }
        let needs = Resources::of_block(&kernel, threads, shared_bytes);
        if arch.multiprocessor().room_for(needs) == 0 {
            return refuse(format!("no multiprocessor has room for {needs:?}"));
        }
        let words: usize = kernel.parameters.iter().map(|parameter| parameter.len().div_ceil(8)).sum();
        if arguments.len() != words {
            return refuse(format!("it takes {words} words of arguments, not {}", arguments.len()));
        }

        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        let mut arguments = arguments.iter();
        for range in &kernel.parameters {
            for (bytes, word) in parameters[range.clone()].chunks_mut(8).zip(&mut arguments) {
                bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
            }
        }
        let (counts, start, end, done) = Default::default();
        Ok(Self {
            kernel,
            launch,
            parameters,
            needs,
            is_cooperative: false,
            context: 0,
            counts,
            start,
            end,
            done,
        })
    }

    /// The same launch, with all its blocks resident at once.
    pub fn cooperative(self, arch: Arch) -> Result<Self, Error> {
        let (blocks, room) =
            (self.blocks(), arch.multiprocessor().room_for(self.needs) * arch.multiprocessors);
        if blocks > room.into() {
            return Err(Error::Launch(format!(
                "kernel `{}`: {blocks} blocks do not fit at once",
                self.kernel.name
            )));
        }
        Ok(Self { is_cooperative: true, ..self })
    }

    /// Has the launch traced, as the next one after `depth`.
    pub fn trace_after(&mut self, depth: Depth) {
        self.start = Some(Depth { launches: depth.launches + 1, ..depth });
    }

    pub fn blocks(&self) -> u64 {
        self.launch.grid.into_iter().map(u64::from).product()
    }
}

/// The coordinates of item number `index` in a box of this size. The first axis varies fastest.
pub fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let [x, y] = [x, y].map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
