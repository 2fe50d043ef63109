//! The state of 32 threads. Each has its own program counter, and threads at the same instruction execute it together.

use fastrand::Rng;

use super::block::POISON;
use super::grid::{Grid, coordinates};
use super::trace::{Depth, WarpTrace};
use super::warpgroup::Hold;
use crate::Kernel;
use crate::ptx::{Lanes, Slot, Special, WARP_SIZE};

/// One warp. Each set of its threads is a mask with a bit for each lane.
pub struct Warp {
    /// The warp's place in its block.
    pub index: usize,
    /// The threads that have not exited.
    pub alive: u32,
    /// The threads that are not waiting for other threads.
    pub ready: u32,
    /// The threads that wait at a warp-wide instruction, such as a shuffle, for the others to reach it.
    pub converging: u32,
    /// What the whole warp waits for, whichever threads are `ready`.
    pub hold: Option<Hold>,
    /// Whether the threads have been put out of step since they last synchronised.
    pub is_split: bool,
    /// Whether its last turn ended with threads that could have gone on.
    pub was_interrupted: bool,
    pub pcs: [u32; WARP_SIZE],
    /// Each thread's local memory, one after another.
    pub local: Vec<u8>,
    pub trace: Option<Box<WarpTrace>>,
    registers: Vec<Lanes>,
}

/// What one thread did wrong.
pub struct Fault {
    pub thread: usize,
    pub pc: u32,
    pub problem: String,
}

/// The lanes of `mask`, starting from lane `first` and wrapping around.
#[inline]
pub fn lanes(mask: u32, first: u32) -> impl Iterator<Item = usize> {
    let mut left = mask.rotate_right(first);
    std::iter::from_fn(move || {
        let lane = (left != 0).then(|| left.trailing_zeros().wrapping_add(first) as usize % WARP_SIZE);
        left &= left.wrapping_sub(1);
        lane
    })
}

/// The mask of the lanes for which `holds` is true.
#[inline]
pub fn mask_of(holds: impl Fn(usize) -> bool) -> u32 {
    (0..WARP_SIZE).fold(0, |mask, lane| mask | u32::from(holds(lane)) << lane)
}

/// For each mask of four lanes, all ones in the lanes that it has.
static QUAD_MASKS: [[u64; 4]; 16] = {
    let (mut masks, mut index) = ([[0; 4]; 16], 0);
    while index < 64 {
        masks[index / 4][index % 4] = ((index / 4) as u64 >> (index % 4) & 1).wrapping_neg();
        index += 1;
    }
    masks
};

impl Warp {
    pub fn new(grid: &Grid, block: [u32; 3], multiprocessor: usize, index: usize, random: &mut Rng) -> Self {
        let (kernel, launch, first) = (&grid.kernel, &grid.launch, index * WARP_SIZE);
        let alive = mask_of(|lane| first + lane < launch.block.iter().product::<u32>() as usize);
        // An unwritten register is random as a predicate, a NaN in any float format, and unmapped as an address.
        let poison = std::array::from_fn(|_| random.u64(..) | 0x7ff8_0000_7fc0_7fc0);
        let mut warp = Self {
            index,
            alive,
            ready: alive,
            converging: 0,
            hold: None,
            is_split: false,
            was_interrupted: false,
            pcs: [0; WARP_SIZE],
            local: vec![POISON; WARP_SIZE * kernel.local_bytes as usize],
            trace: grid.start.map(|depth| WarpTrace::new(kernel.slots, depth)),
            registers: vec![poison; kernel.slots],
        };
        for &(special, slot) in &kernel.specials {
            let value = |lane: usize| match special {
                Special::Thread(axis) => coordinates((first + lane) as u64, launch.block)[axis],
                Special::BlockSize(axis) => launch.block[axis],
                Special::Block(axis) => block[axis],
                Special::GridSize(axis) => launch.grid[axis],
                Special::Lane => lane as u32,
                Special::Warp => index as u32,
                Special::LaneMask(sides) => mask_of(|other| sides[(other.cmp(&lane) as i8 + 1) as usize]),
                Special::Multiprocessor => multiprocessor as u32,
                Special::DynamicSharedBytes => launch.shared_bytes,
            };
            *warp.register(slot) = std::array::from_fn(|lane| value(lane).into());
        }
        warp
    }

    #[inline]
    pub fn read<'a>(&'a self, kernel: &'a Kernel, slot: Slot) -> &'a Lanes {
        match slot {
            Slot::Register(index) => &self.registers[index as usize],
            Slot::Constant(index) => &kernel.constants[index as usize],
        }
    }

    /// The register of a result. A result is never a constant.
    #[inline]
    pub fn register(&mut self, slot: Slot) -> &mut Lanes {
        let Slot::Register(index) = slot else { unreachable!() };
        &mut self.registers[index as usize]
    }

    #[inline]
    pub fn write(&mut self, slot: Slot, mask: u32, values: &Lanes) {
        if mask == u32::MAX {
            *self.register(slot) = *values;
            return;
        }
        // Blend with no branch, so that the loop is vectorised.
        let quads = self.register(slot).as_chunks_mut::<4>().0.iter_mut().zip(values.as_chunks::<4>().0);
        for (quad, (own, values)) in quads.enumerate() {
            let chosen = &QUAD_MASKS[(mask >> (4 * quad) & 15) as usize];
            *own = std::array::from_fn(|lane| own[lane] ^ (own[lane] ^ values[lane]) & chosen[lane]);
        }
    }

    #[inline]
    pub fn jump(&mut self, mask: u32, pc: u32) {
        for (lane, own) in self.pcs.iter_mut().enumerate() {
            *own = if mask & 1 << lane == 0 { *own } else { pc };
        }
    }

    /// Lets the threads of `mask`, which have synchronised, go on from `pc`.
    pub fn resume(&mut self, mask: u32, pc: u32) {
        self.jump(mask, pc);
        self.ready |= mask;
        self.converging &= !mask;
        self.is_split = false;
    }

    /// The depth that comes after these threads, if the launch is traced.
    #[inline]
    pub fn depth(&self, threads: u32) -> Depth {
        self.trace.as_ref().map_or_else(Depth::default, |trace| trace.depth(threads))
    }

    /// Tells the trace that these threads have waited for something of this `depth`.
    #[inline]
    pub fn follow(&mut self, threads: u32, depth: Depth) {
        if let Some(trace) = &mut self.trace {
            trace.wait_for(threads, depth);
        }
    }

    #[inline]
    pub fn can_run(&self) -> bool {
        self.ready != 0 && self.hold.is_none()
    }

    /// The lowest program counter among `mask`, or `u32::MAX` if that is empty.
    #[inline]
    pub fn lowest_pc(&self, mask: u32) -> u32 {
        lanes(mask, 0).map(|lane| self.pcs[lane]).fold(u32::MAX, u32::min)
    }

    #[inline]
    pub fn lanes_at(&self, pc: u32) -> u32 {
        mask_of(|lane| self.pcs[lane] == pc)
    }

    /// A fault at the instruction where the lane waits.
    #[cold]
    pub fn fault(&self, lane: usize, problem: String) -> Fault {
        Fault { thread: self.index * WARP_SIZE + lane, pc: self.pcs[lane], problem }
    }
}
