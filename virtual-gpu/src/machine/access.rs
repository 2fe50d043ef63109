//! Executes loads, stores, atomics and fences. Every access is checked for bounds and alignment.

use super::execute::{Executor, Flow, LaneResult, Stop};
use super::warp::lanes;
use crate::arch::RESERVED_SHARED_BYTES;
use crate::memory::{Location, Owner};
use crate::ptx::{
    Access, Address, Instruction, LOCAL_WINDOW, Order, PARAMETER_WINDOW, SHARED_WINDOW, Scope, Space,
    Strength, TABLE_WINDOW, Update, VARIABLE_WINDOW,
};

/// The most elements of a vector.
const MAX_ELEMENTS: usize = 8;

/// An address in global memory that is all in its register.
pub const GLOBAL: Address = Address { space: Space::Global, offset: 0 };

/// Where an access goes. Offsets are into the block's shared memory and the warp's local memory.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Global(Location<'a>),
    Shared(usize),
    Local(usize),
    ReadOnly(&'a [u8]),
}

impl<'a> Executor<'_, 'a> {
    /// Resolves an access of `bytes` at a lane's `base` plus the offset of `address`. The sum must be a multiple of
    /// `alignment`.
    #[inline(always)]
    pub fn place(
        &self,
        lane: usize,
        base: u64,
        address: Address,
        bytes: usize,
        alignment: usize,
    ) -> LaneResult<Place<'a>> {
        let (kernel, at) = (self.env.kernel, base.wrapping_add(address.offset));
        let (space, at) = match (address.space, at & !u64::from(u32::MAX)) {
            (Space::Generic, SHARED_WINDOW) | (Space::Shared, _) => (Space::Shared, at as u32 as usize),
            (Space::Generic, LOCAL_WINDOW) | (Space::Local, _) => (Space::Local, at as u32 as usize),
            (Space::Generic, PARAMETER_WINDOW) | (Space::Parameter, _) => {
                (Space::Parameter, at as u32 as usize)
            }
            _ => (Space::Global, at as usize),
        };
        if at & (alignment - 1) != 0 {
            return Err((lane, format!("the address {at:#x} is not a multiple of {alignment}")));
        }
        let within = |name: &str, start: u64, size: usize| match at.checked_sub(start as usize) {
            Some(offset) if offset + bytes <= size => Ok(offset),
            _ => {
                let offset = at.wrapping_sub(start as usize) as isize;
                Err((
                    lane,
                    format!("{bytes} bytes at offset {offset} are outside the {size} bytes of {name}"),
                ))
            }
        };
        let (parameters, local) = (self.env.parameters, kernel.local_bytes as usize);
        Ok(match space {
            Space::Shared => {
                Place::Shared(within("shared memory", RESERVED_SHARED_BYTES.into(), self.block.shared.len())?)
            }
            Space::Local => Place::Local(lane * local + within("local memory", 0, local)?),
            Space::Parameter => Place::ReadOnly(&parameters[within("parameters", 0, parameters.len())?..]),
            _ if at as u64 >> 32 == VARIABLE_WINDOW >> 32
                && let Some(pages) = self.env.variables =>
            {
                Place::Global(Location {
                    pages,
                    offset: within("the module's variables", VARIABLE_WINDOW, pages.len())?,
                })
            }
            _ if at as u64 >> 32 == TABLE_WINDOW >> 32 => Place::ReadOnly(
                &kernel.tables[within("the module's variables", TABLE_WINDOW, kernel.tables.len())?..],
            ),
            _ => Place::Global(
                self.env.memory.locate(self.env.gpu, at as u64, bytes).map_err(|it| (lane, it))?,
            ),
        })
    }

    /// Like [`place`](Self::place), for an instruction that only takes shared memory. Returns the offset in that
    /// memory.
    pub fn shared_offset(&self, lane: usize, base: u64, address: Address, bytes: usize) -> LaneResult<usize> {
        match self.place(lane, base, address, bytes, bytes)? {
            Place::Shared(offset) => Ok(offset),
            _ => Err((lane, "the address is not in shared memory".into())),
        }
    }

    /// Like [`place`](Self::place), for an instruction that only takes global memory.
    pub fn global_location(
        &self,
        lane: usize,
        address: u64,
        bytes: usize,
        alignment: usize,
    ) -> LaneResult<Location<'a>> {
        match self.place(lane, address, GLOBAL, bytes, alignment)? {
            Place::Global(at) => Ok(at),
            _ => Err((lane, "the address is not in global memory".into())),
        }
    }

    pub fn load(
        &mut self,
        instruction: &Instruction,
        access: Access,
        pc: u32,
        enabled: u32,
    ) -> LaneResult<Flow> {
        let (Access { address, bytes, is_signed, strength }, mut values) = (access, [0; MAX_ELEMENTS]);
        let values = &mut values[..instruction.results.len()];
        let (total, unused_bits) = (bytes * values.len(), 64 - 8 * bytes);
        for lane in lanes(enabled, 0) {
            let place = self.place(lane, self.operand(instruction, 0)[lane], address, total, total)?;
            self.read(place, strength, bytes, values);
            self.trace_load(pc, access, lane, place, values);
            for (&slot, &value) in instruction.results.iter().zip(&*values) {
                let extended = ((value << unused_bits) as i64 >> unused_bits) as u64;
                self.warp.register(slot)[lane] = if is_signed { extended } else { value };
            }
        }
        let Strength::Strong(order) = strength else { return Ok(Flow::Next) };
        self.acquire(order);
        Ok(Flow::Stop(Stop::Polled))
    }

    /// Reads `values`, each of `bytes`.
    #[inline(always)]
    pub fn read(&mut self, place: Place<'_>, strength: Strength, bytes: usize, values: &mut [u64]) {
        let memory = match place {
            Place::Shared(offset) => &self.block.shared[offset..],
            Place::Local(offset) => &self.warp.local[offset..],
            Place::ReadOnly(memory) => memory,
            Place::Global(at) => {
                self.count_transfer(at, false, bytes * values.len());
                return match strength {
                    Strength::Weak => self.block.view.load(at, bytes, values),
                    Strength::NonCoherent => self.block.view.load_non_coherent(at, bytes, values),
                    Strength::Strong(_) => {
                        self.block.view.load_strong(at, bytes, values, self.env.random.u8(..))
                    }
                };
            }
        };
        for (index, value) in values.iter_mut().enumerate() {
            let element = &memory[index * bytes..];
            *value = match bytes {
                1 => element[0].into(),
                2 => u16::from_le_bytes(first(element)).into(),
                4 => u32::from_le_bytes(first(element)).into(),
                _ => u64::from_le_bytes(first(element)),
            };
        }
    }

    pub fn store(&mut self, instruction: &Instruction, access: Access, enabled: u32) -> LaneResult<Flow> {
        let (Access { address, bytes, strength, .. }, mut values) = (access, [0; MAX_ELEMENTS]);
        let values = &mut values[..instruction.operands.len() - 1];
        let total = bytes * values.len();
        if let Strength::Strong(order) = strength {
            self.release(order, enabled);
        }
        for lane in lanes(enabled, self.env.random.u32(..)) {
            let place = self.place(lane, self.operand(instruction, 0)[lane], address, total, total)?;
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.operand(instruction, 1 + index)[lane];
            }
            self.watch_for_early_signal(place, strength);
            self.trace_store(access, lane, place, values);
            self.write(lane, place, bytes, values)?;
        }
        Ok(if strength == Strength::Weak { Flow::Next } else { self.maybe_preempt() })
    }

    #[inline]
    fn watch_for_early_signal(&mut self, written: Place<'_>, strength: Strength) {
        let Place::Global(at) = written else { return };
        let Owner::Gpu(owner) = at.pages.owner else { return };
        match strength {
            Strength::Strong(order) => {
                let readers = if owner == self.env.gpu { order.scope } else { Scope::System };
                self.block.has_signalled_early |= self.block.released_to < readers;
            }
            _ => self.block.released_to = Scope::Block,
        }
    }

    /// Sometimes ends the block's turn. Turns are long, so a race between two nearby atomics would otherwise never
    /// show.
    fn maybe_preempt(&mut self) -> Flow {
        if self.env.random.u8(..4) == 0 { Flow::Stop(Stop::Preempted) } else { Flow::Next }
    }

    /// Writes `values`, each of `bytes`.
    #[inline(always)]
    pub fn write(&mut self, lane: usize, place: Place<'_>, bytes: usize, values: &[u64]) -> LaneResult {
        let memory = match place {
            Place::Shared(offset) => {
                self.block.hazards.write(offset, bytes * values.len()).map_err(|problem| (lane, problem))?;
                &mut self.block.shared[offset..]
            }
            Place::Local(offset) => &mut self.warp.local[offset..],
            Place::ReadOnly(_) => return Err((lane, "the memory is read-only here".into())),
            Place::Global(at) => {
                self.count_transfer(at, true, bytes * values.len());
                self.block.has_progressed = true;
                self.block.view.store(at, bytes, values);
                return Ok(());
            }
        };
        for (index, &value) in values.iter().enumerate() {
            let element = &mut memory[index * bytes..];
            match bytes {
                1 => element[0] = value as u8,
                2 => element[..2].copy_from_slice(&(value as u16).to_le_bytes()),
                4 => element[..4].copy_from_slice(&(value as u32).to_le_bytes()),
                _ => element[..8].copy_from_slice(&value.to_le_bytes()),
            }
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        instruction: &Instruction,
        access: Access,
        update: &Update,
        pc: u32,
        enabled: u32,
    ) -> LaneResult<Flow> {
        let Access { address, bytes, strength: Strength::Strong(order), .. } = access else { unreachable!() };
        let (result, mut has_changed) = (instruction.results.first(), false);
        self.release(order, enabled);
        for lane in lanes(enabled, self.env.random.u32(..)) {
            let [base, first, second] = [0, 1, 2].map(|index| self.operand(instruction, index)[lane]);
            let update = |old| update(old, first, second) & u64::MAX >> (64 - 8 * bytes);
            let old = match self.place(lane, base, address, bytes, bytes)? {
                place @ Place::Global(at) => {
                    self.watch_for_early_signal(place, access.strength);
                    self.check_link_has_atomics(at, order.scope).map_err(|problem| (lane, problem))?;
                    self.count_transfer(at, true, bytes);
                    self.count_transfer(at, false, result.map_or(0, |_| bytes));
                    let old = self.block.view.update(at, bytes, order.scope, update);
                    self.trace_atomic(pc, access, lane, place, [old, update(old)]);
                    old
                }
                place @ Place::Shared(_) => {
                    let mut old = [0];
                    self.read(place, Strength::Weak, bytes, &mut old);
                    self.write(lane, place, bytes, &old.map(update)).map(|()| old[0])?
                }
                _ => return Err((lane, "an atomic needs global or shared memory".into())),
            };
            has_changed |= update(old) != old;
            if let Some(&slot) = result {
                self.warp.register(slot)[lane] = old;
            }
        }
        self.acquire(order);
        self.block.has_progressed |= has_changed;
        // An atomic that changed nothing has probably found a lock taken, so treat it as a poll.
        Ok(if has_changed { self.maybe_preempt() } else { Flow::Stop(Stop::Polled) })
    }

    fn check_link_has_atomics(&self, at: Location<'_>, scope: Scope) -> Result<(), String> {
        match at.pages.owner {
            Owner::Host if scope == Scope::System => {
                Err("the link to the host does not carry atomics".into())
            }
            Owner::Gpu(owner) if owner != self.env.gpu && self.env.memory.lacks_peer_atomics => {
                Err(format!("the link to GPU {owner} does not carry atomics"))
            }
            _ => Ok(()),
        }
    }

    pub fn fence(&mut self, order: Order, enabled: u32) {
        self.release(order, enabled);
        self.acquire(order);
    }

    fn release(&mut self, order: Order, enabled: u32) {
        if order.releases {
            self.block.view.release(self.env.context, order.scope);
            // No release covers a bulk store that is still in flight.
            if !self.block.bulk.has_stores() {
                self.block.released_to = self.block.released_to.max(order.scope);
            }
            self.env.counts.system_fences +=
                u64::from(order.scope == Scope::System) * u64::from(enabled.count_ones());
        }
    }

    fn acquire(&mut self, order: Order) {
        if order.acquires {
            self.block.view.acquire(self.env.context, order.scope);
        }
    }

    #[inline]
    pub fn count_transfer(&mut self, at: Location<'_>, is_outward: bool, bytes: usize) {
        let gpu = self.env.gpu;
        if let Owner::Gpu(peer) = at.pages.owner
            && peer != gpu
            && bytes > 0
        {
            let link = if is_outward { (gpu, peer) } else { (peer, gpu) };
            *self.env.counts.link_bytes.entry(link).or_default() += bytes as u64;
        }
    }
}

/// The first `N` bytes of memory that has been checked to have them.
#[inline]
pub fn first<const N: usize>(memory: &[u8]) -> [u8; N] {
    *memory.first_chunk().expect("the access is in bounds")
}
