//! The operations on memory.

use std::collections::HashMap;

use iris_compiler::ir::{Access, Addressing, AtomicOp, BinaryOp, Inst, Op, Ordering, Quorum, Scalar};

use super::lane::{Known, Lane};
use super::memory::Thread;
use super::{Flow, Interpreted, Interpreter, number};

/// A live lane of an access.
struct Place {
    index: u32,
    address: u64,
    /// Whether another live lane has this address.
    is_shared: bool,
}

impl Interpreter<'_> {
    pub(super) fn effect(&mut self, inst: &Inst) -> Interpreted<Flow> {
        let result = match inst.op {
            Op::Load { access, .. } => self.update(access, AtomicOp::Load)?,
            Op::Store { access, value, .. } => self.update(access, AtomicOp::Store(value))?,
            Op::Atomic { access, op, ordering, .. } => {
                self.ordered(ordering, |this| this.update(access, op))?
            }
            Op::Fence { ordering, .. } => self.ordered(ordering, |_| Ok(Vec::new()))?,
            Op::Barrier => self.ordered(Ordering::Acquire, |_| Ok(Vec::new()))?,
            Op::Wait { address, until, value, timeout, .. } => {
                let access =
                    Access { element: self.kernel.type_of(value).scalar, base: address, lanes: None };
                let seen = self.ordered(Ordering::Acquire, |this| this.update(access, AtomicOp::Load))?;
                let details = [self.sure(seen[0])?, self.scalar(value)?];
                if !number::is_met(until, access.element, details[0].into(), details[1].into()) {
                    if self.program != self.grid.map(|count| count - 1) {
                        return Err("a timeout, after which other programs may not run".into());
                    }
                    self.record(vec![(timeout.0, details)]);
                    return Ok(Flow::Return);
                }
                seen
            }
            Op::Poll { access, quorum, until, value, .. } => {
                // It ends with a barrier, whatever its ordering.
                let seen = self.ordered(Ordering::Acquire, |this| this.update(access, AtomicOp::Load))?;
                let mut passed = Vec::new();
                for Place { index, .. } in self.places(access)? {
                    let [seen, value] =
                        [self.sure(seen[index as usize])?, self.sure(self.lane(value, index))?];
                    passed.push(number::is_met(until, access.element, seen.into(), value.into()));
                }
                if if quorum == Quorum::All { passed.contains(&false) } else { !passed.contains(&true) } {
                    return Err("a poll that gives up".into());
                }
                self.assign(&inst.results, vec![seen, vec![Lane::exactly(false)]]);
                return Ok(Flow::Next);
            }
            Op::Clock => return Err("a reading of the clock".into()),
            ref op => self.queued(op)?,
        };
        self.assign(&inst.results, vec![result]);
        Ok(Flow::Next)
    }

    /// Adds the barriers that the GPU lowering does.
    fn ordered(
        &mut self,
        ordering: Ordering,
        run: impl FnOnce(&mut Self) -> Interpreted<Vec<Lane>>,
    ) -> Interpreted<Vec<Lane>> {
        if ordering.releases() {
            self.check_drained()?;
            self.state.memory.barrier();
        }
        let result = run(self);
        if ordering.acquires() {
            self.state.memory.barrier();
        }
        result
    }

    /// Applies `op` to each live lane's element, and gives the old values.
    fn update(&mut self, access: Access, op: AtomicOp) -> Interpreted<Vec<Lane>> {
        let element = access.element;
        let places = self.places(access)?;
        let writes = op != AtomicOp::Load;
        if writes {
            places.iter().try_for_each(|place| self.check_not_fetching(place.address, element))?;
        }
        if self.model.is_some() {
            let thread =
                |index| access.lanes.map_or(Thread::Leader, |lanes| Thread::Lane(lanes.shape, index));
            let accesses: Vec<_> = places.iter().map(|place| (thread(place.index), place.address)).collect();
            self.state.memory.touch(&accesses, element, writes)?;
        }
        let mut results =
            vec![Lane::unspecified(element); access.lanes.map_or(1, |lanes| lanes.shape.lanes() as usize)];
        for Place { index, address, is_shared } in places {
            let old = self.state.memory.read(address, element)?;
            results[index as usize] = old.unless(is_shared && writes);
            if writes {
                let (new, commutes) = self.updated(op, element, old, index);
                self.state.memory.write(address, element, new.unless(is_shared && !commutes))?;
            }
        }
        Ok(results)
    }

    /// Reads a tile with whichever threads the lowering likes. Its dead lanes are zeros. Also gives the addresses.
    pub(super) fn read_padded(&mut self, access: Access) -> Interpreted<(Vec<Lane>, Vec<u64>)> {
        let places = self.places(access)?;
        if self.model.is_some() {
            let accesses: Vec<_> = places.iter().map(|place| (Thread::Several, place.address)).collect();
            self.state.memory.touch(&accesses, access.element, false)?;
        }
        let mut lanes = vec![Lane::exactly(0_u8); access.shape().map_or(1, |shape| shape.lanes() as usize)];
        for place in &places {
            lanes[place.index as usize] = self.state.memory.read(place.address, access.element)?;
        }
        Ok((lanes, places.iter().map(|place| place.address).collect()))
    }

    /// The new value, and whether the order of such updates makes no difference.
    fn updated(&self, op: AtomicOp, element: Scalar, old: Lane, index: u32) -> (Lane, bool) {
        let (op, operand) = match op {
            AtomicOp::Load => return (old, true),
            AtomicOp::Store(value) | AtomicOp::Exchange(value) => return (self.lane(value, index), false),
            AtomicOp::CompareExchange { expected, new } => {
                let expected = self.lane(expected, index);
                let result = if old.bits == expected.bits { self.lane(new, index) } else { old };
                return (result.unless(old.known.max(expected.known) == Known::Not), false);
            }
            AtomicOp::Add(operand) if element == Scalar::F32 && self.quirks.atomic_add_flushes => {
                let sum = Lane::binary(BinaryOp::Add, element, flush(old), flush(self.lane(operand, index)));
                return (flush(sum), false);
            }
            AtomicOp::Add(operand) => (BinaryOp::Add, operand),
            AtomicOp::Sub(operand) => (BinaryOp::Sub, operand),
            AtomicOp::And(operand) => (BinaryOp::And, operand),
            AtomicOp::Or(operand) => (BinaryOp::Or, operand),
            AtomicOp::Xor(operand) => (BinaryOp::Xor, operand),
            AtomicOp::Min(operand) => (BinaryOp::Min, operand),
            AtomicOp::Max(operand) => (BinaryOp::Max, operand),
        };
        (Lane::binary(op, element, old, self.lane(operand, index)), element.is_integer())
    }

    fn places(&self, access: Access) -> Interpreted<Vec<Place>> {
        let base = self.scalar(access.base)?;
        let Some(lanes) = access.lanes else {
            return Ok(vec![Place { index: 0, address: base, is_shared: false }]);
        };
        let (mut places, mut users) = (Vec::new(), HashMap::<u64, u32>::new());
        for (index, live) in (0..).zip(self.live(lanes.shape, lanes.live)?) {
            if self.sure(live)? == 0 {
                continue;
            }
            let (row, col) = (u64::from(index / lanes.shape.cols), u64::from(index % lanes.shape.cols));
            let distance = match lanes.addressing {
                Addressing::Rows { stride } => row.saturating_mul(self.scalar(stride)?).saturating_add(col),
                Addressing::Indexed { indices } => self.sure(self.lane(indices, index))?,
            };
            let address = base.saturating_add(distance.saturating_mul(access.element.bytes().into()));
            self.state.memory.read(address, access.element)?;
            *users.entry(address).or_default() += 1;
            places.push(Place { index, address, is_shared: false });
        }
        if users.len() < places.len() && matches!(lanes.addressing, Addressing::Rows { .. }) {
            return Err("rows that overlap".into());
        }
        places.iter_mut().for_each(|place| place.is_shared = users[&place.address] > 1);
        Ok(places)
    }
}

/// An `f32`, or a zero of the same sign if it is subnormal.
fn flush(lane: Lane) -> Lane {
    if f32::from_bits(lane.bits as u32).is_subnormal() {
        Lane { bits: lane.bits & 1 << 31, ..lane }
    } else {
        lane
    }
}
