//! Executes the warp-wide instructions: shuffles, votes, elections, reductions and matrix instructions.

use std::array::from_fn;

use super::access::first;
use super::execute::{Executor, LaneResult};
use super::warp::{Fault, lanes, mask_of};
use crate::ptx::{Address, Collective, Format, Instruction, Lanes, Op, Reduction, Shuffle, Vote, WARP_SIZE};

/// The bytes of one row of an 8 by 8 matrix of 16-bit elements.
const ROW_BYTES: usize = 16;

/// What a shuffle reads from a thread that takes no part in it.
const UNDEFINED: u64 = u64::MAX;

/// An instruction, and the threads that are at it.
type Participants<'i> = (&'i Instruction, u32);

impl<'a> Executor<'_, 'a> {
    /// Runs each warp-wide instruction that all its threads have reached, and returns the mask of those threads.
    pub fn run_collectives(&mut self) -> Result<u32, Fault> {
        let (mut left, mut resumed) = (self.warp.converging, 0);
        while left != 0 {
            let (parts, members) = self.participants(left.trailing_zeros() as usize, left);
            let present = threads_of(&parts);
            if members & self.warp.alive & !present == 0 {
                let outcome = self.run_converged(collective_of(parts[0].0), &parts);
                outcome.map_err(|(lane, problem)| self.warp.fault(lane, problem))?;
                for &(_, threads) in &parts {
                    self.warp.resume(threads, self.warp.lowest_pc(threads) + 1);
                }
                resumed |= present;
            }
            left &= !present;
        }
        Ok(resumed)
    }

    /// The threads among `waiting` that execute a warp-wide instruction together with `lane`, including `lane`, and
    /// their member mask.
    ///
    /// Threads execute together if they give the same mask to instructions of the same form. Those instructions may be
    /// in different branches, except for the matrix instructions, which are `.aligned`.
    fn participants(&self, lane: usize, mut waiting: u32) -> (Vec<Participants<'a>>, u32) {
        let instructions = &self.env.kernel.instructions;
        let own = &instructions[self.warp.pcs[lane] as usize];
        let (members, mut parts) = (self.members(own)[lane] as u32, Vec::new());
        while waiting != 0 {
            let pc = self.warp.lowest_pc(waiting);
            let (instruction, here) = (&instructions[pc as usize], self.warp.lanes_at(pc) & waiting);
            let is_same_form = match (collective_of(own), collective_of(instruction)) {
                (Collective::Vote(own, _), Collective::Vote(other, _)) => own == other,
                (own, other) => own == other && !is_aligned(own),
            };
            let threads = here & mask_of(|other| self.members(instruction)[other] as u32 == members);
            if threads != 0 && (is_same_form || pc == self.warp.pcs[lane]) {
                parts.push((instruction, threads));
            }
            waiting &= !here;
        }
        (parts, members)
    }

    /// The member mask that each thread gave.
    fn members(&self, instruction: &Instruction) -> &Lanes {
        self.operand(instruction, instruction.operands.len() - 1)
    }

    /// Runs an instruction that all the live threads of the warp have reached at once.
    pub fn collective(
        &mut self,
        instruction: &Instruction,
        collective: &Collective,
        mut present: u32,
    ) -> LaneResult {
        let (members, alive) = (self.members(instruction).map(|mask| mask as u32), present);
        while present != 0 {
            let lane = present.trailing_zeros() as usize;
            let threads = present & mask_of(|other| members[other] == members[lane]);
            if members[lane] & alive & !threads != 0 {
                return Err((lane, "a thread in its mask gave another mask".into()));
            }
            self.run_converged(*collective, &[(instruction, threads)])?;
            present &= !threads;
        }
        Ok(())
    }

    /// Runs one warp-wide instruction, whose threads have all arrived and all gave the same mask.
    fn run_converged(&mut self, collective: Collective, parts: &[Participants<'_>]) -> LaneResult {
        let (instruction, present) = (parts[0].0, threads_of(parts));
        let lane = parts[0].1.trailing_zeros() as usize;
        if let Some(outsider) = lanes(present & !(self.members(instruction)[lane] as u32), 0).next() {
            return Err((outsider, "the thread is not in its own mask".into()));
        }
        if is_aligned(collective) && present != u32::MAX {
            return Err((lane, "it needs all 32 threads of the warp".into()));
        }
        self.trace_collective(collective, present);
        match collective {
            Collective::Sync => {}
            Collective::Shuffle(mode) => self.shuffle(parts, mode),
            Collective::Vote(vote, _) => {
                let truth = parts.iter().fold(0, |truth, &(instruction, threads)| {
                    let is_negated = collective_of(instruction) == Collective::Vote(vote, true);
                    truth | self.truth(instruction.operands[0], is_negated) & threads
                });
                let outcome = match vote {
                    Vote::All => u32::from(truth == present),
                    Vote::Any => u32::from(truth != 0),
                    Vote::Uniform => u32::from(truth == present || truth == 0),
                    Vote::Ballot => truth,
                    Vote::Count => truth.count_ones(),
                };
                self.write_results(parts, 0, &[outcome.into(); WARP_SIZE]);
            }
            Collective::Reduce(reduction) => {
                let values = self.read_operands(parts, 0);
                let values = lanes(present, 0).map(|lane| values[lane] as u32);
                let outcome = values.reduce(|a, b| reduce(reduction, a, b)).unwrap_or(0);
                self.write_results(parts, 0, &[outcome.into(); WARP_SIZE]);
            }
            Collective::Elect => {
                let leader = lanes(present, self.block.first_candidate).next().unwrap_or(lane);
                self.write_results(parts, 0, &[leader as u64; WARP_SIZE]);
                self.write_results(parts, 1, &from_fn(|lane| (lane == leader).into()));
            }
            Collective::LoadMatrix { address, is_transposed } => {
                // A result may share a register with the address, so read all fragments before writing any.
                let mut fragments = [[0; WARP_SIZE]; 4];
                let element =
                    |offset: usize| u64::from(u16::from_le_bytes(first(&self.block.shared[offset..])));
                for (matrix, fragment) in fragments[..instruction.results.len()].iter_mut().enumerate() {
                    let offsets = self.fragment_offsets(instruction, address, matrix, is_transposed)?;
                    *fragment = offsets.map(|[low, high]| element(low) | element(high) << 16);
                }
                for (&slot, fragment) in instruction.results.iter().zip(&fragments) {
                    *self.warp.register(slot) = *fragment;
                }
            }
            Collective::StoreMatrix { address, is_transposed } => {
                for matrix in 0..instruction.operands.len() - 2 {
                    let offsets = self.fragment_offsets(instruction, address, matrix, is_transposed)?;
                    for ([low, high], pair) in offsets.into_iter().zip(*self.operand(instruction, 1 + matrix))
                    {
                        for offset in [low, high] {
                            self.block.hazards.write(offset, 2).map_err(|problem| (lane, problem))?;
                        }
                        self.block.shared[low..][..2].copy_from_slice(&pair.to_le_bytes()[..2]);
                        self.block.shared[high..][..2].copy_from_slice(&pair.to_le_bytes()[2..4]);
                    }
                }
            }
            Collective::Mma { factors, depth } => self.mma(instruction, factors, depth),
            Collective::PublishMap { to, from } => self.publish_map(instruction, to, from)?,
            Collective::Warpgroup(operation) => self.warpgroup(instruction, operation)?,
        }
        Ok(())
    }

    /// Operand number `index` of each thread's own instruction. It is undefined for a thread that takes no part.
    fn read_operands(&self, parts: &[Participants<'_>], index: usize) -> Lanes {
        let mut values = [UNDEFINED; WARP_SIZE];
        for &(instruction, threads) in parts {
            let own = self.operand(instruction, index);
            lanes(threads, 0).for_each(|lane| values[lane] = own[lane]);
        }
        values
    }

    /// Writes result number `index` of each thread's own instruction, if it has that result.
    fn write_results(&mut self, parts: &[Participants<'_>], index: usize, values: &Lanes) {
        for &(instruction, threads) in parts {
            if let Some(&slot) = instruction.results.get(index) {
                self.warp.write(slot, threads, values);
            }
        }
    }

    fn shuffle(&mut self, parts: &[Participants<'_>], mode: Shuffle) {
        let [values, amounts, bounds] = [0, 1, 2].map(|index| self.read_operands(parts, index));
        // The third operand packs the last lane of a segment, and the mask of the bits that number the segments.
        let sources: [_; WARP_SIZE] = from_fn(|lane| {
            let [amount, clamp, segment] =
                [amounts[lane], bounds[lane], bounds[lane] >> 8].map(|it| it as i32 & 31);
            let (lane, start) = (lane as i32, lane as i32 & segment);
            let limit = start | clamp & !segment;
            match mode {
                Shuffle::Up => Some(lane - amount).filter(|&source| source >= limit),
                Shuffle::Down => Some(lane + amount).filter(|&source| source <= limit),
                Shuffle::Butterfly => Some(lane ^ amount).filter(|&source| source <= limit),
                Shuffle::Index => Some(start | amount & !segment).filter(|&source| source <= limit),
            }
        });
        let shuffled = from_fn(|lane| values[sources[lane].map_or(lane, |source| source as usize)]);
        self.write_results(parts, 0, &shuffled);
        self.write_results(parts, 1, &sources.map(|source| source.is_some().into()));
    }

    /// The offset in shared memory of each thread's two elements of one 8 by 8 matrix. The eight threads from `8 *
    /// matrix` on give the addresses of its rows. Thread `t` holds columns `2 * (t % 4)` and `2 * (t % 4) + 1` of row
    /// `t / 4`.
    fn fragment_offsets(
        &self,
        instruction: &Instruction,
        address: Address,
        matrix: usize,
        is_transposed: bool,
    ) -> LaneResult<[[usize; 2]; WARP_SIZE]> {
        let mut rows = [0; 8];
        for (row, lane) in rows.iter_mut().zip(8 * matrix..) {
            *row = self.shared_offset(lane, self.operand(instruction, 0)[lane], address, ROW_BYTES)?;
        }
        let offset = |row: usize, column: usize| {
            if is_transposed { rows[column] + 2 * row } else { rows[row] + 2 * column }
        };
        Ok(from_fn(|lane| [0, 1].map(|half| offset(lane / 4, 2 * (lane % 4) + half))))
    }

    /// Executes `mma.sync`. Each register of a factor is an 8 by 8 block, spread over the threads in `ldmatrix`'s
    /// layout. A's blocks go down and then across. B's blocks are transposed, and go along the depth. The accumulator
    /// has the layout of A's first two blocks, with a register for each element.
    fn mma(&mut self, instruction: &Instruction, factors: Format, depth: usize) {
        let (a_registers, b_registers) = (depth / 4, depth / 8);
        let (mut a, mut b) = ([[0.0; 16]; 16], [[0.0; 8]; 16]);
        for register in 0..a_registers + b_registers {
            for (lane, pair) in self.operand(instruction, register).iter().enumerate() {
                for half in 0..2 {
                    let (row, column, value) =
                        (lane / 4, 2 * (lane % 4) + half, factors.decode(pair >> (16 * half)));
                    match register.checked_sub(a_registers) {
                        None => a[register % 2 * 8 + row][register / 2 * 8 + column] = value,
                        Some(block) => b[block * 8 + column][row] = value,
                    }
                }
            }
        }
        // The ISA leaves the order of the sum open, and promises at least `f32`'s precision.
        let products = a.map(|row| {
            let add = |sums: [f64; 8], (x, b_row): (&f64, &[f64; 8])| {
                from_fn(|column| sums[column] + x * b_row[column])
            };
            row[..depth].iter().zip(&b).fold([0.0; 8], add)
        });
        let results: [_; 4] = from_fn(|register| {
            let addends = self.operand(instruction, a_registers + b_registers + register);
            from_fn(|lane| {
                let product = products[register / 2 * 8 + lane / 4][2 * (lane % 4) + register % 2];
                ((product + Format::F32.decode(addends[lane])) as f32).to_bits().into()
            })
        });
        instruction
            .results
            .iter()
            .zip(results)
            .for_each(|(&slot, values)| *self.warp.register(slot) = values);
    }
}

fn threads_of(parts: &[Participants<'_>]) -> u32 {
    parts.iter().fold(0, |all, (_, threads)| all | threads)
}

fn collective_of(instruction: &Instruction) -> Collective {
    let Op::Collective(collective) = instruction.op else { unreachable!() };
    collective
}

/// Whether all 32 threads must be at the same instruction.
fn is_aligned(collective: Collective) -> bool {
    matches!(
        collective,
        Collective::LoadMatrix { .. }
            | Collective::StoreMatrix { .. }
            | Collective::Mma { .. }
            | Collective::PublishMap { .. }
            | Collective::Warpgroup(_)
    )
}

fn reduce(reduction: Reduction, a: u32, b: u32) -> u32 {
    match reduction {
        Reduction::Add => a.wrapping_add(b),
        Reduction::Min { is_signed: true } => (a as i32).min(b as i32) as u32,
        Reduction::Max { is_signed: true } => (a as i32).max(b as i32) as u32,
        Reduction::Min { is_signed: false } => a.min(b),
        Reduction::Max { is_signed: false } => a.max(b),
        Reduction::And => a & b,
        Reduction::Or => a | b,
        Reduction::Xor => a ^ b,
    }
}
