//! Pipelines, with every rule of their queue checked. A fetch reads its tile at once, and it is an error if the program
//! could change that memory before the fetch is awaited or drained.

use std::collections::{HashMap, VecDeque};

use iris_compiler::ir::{Access, Addressing, Inst, Matrix, Op, Scalar, Slot};
use iris_compiler::ir::{WHOLE_FETCH_ALIGNMENT, WHOLE_FETCH_SPAN};

use super::lane::Lane;
use super::{Flow, Interpreted, Interpreter};

#[derive(Default)]
pub struct Queue {
    lead: usize,
    has_producer: bool,
    tail: Stage,
    is_reserved: bool,
    committed: VecDeque<Stage>,
    current: Stage,
    /// The base, stride, rows and columns of each slot's matrix, if `Describe` has accepted it.
    matrices: HashMap<Slot, [u64; 4]>,
}

#[derive(Default)]
struct Stage {
    tiles: HashMap<Slot, Vec<Lane>>,
    /// The address and the size of each element that a fetch in flight reads.
    in_flight: Vec<(u64, u64)>,
}

impl Queue {
    fn in_flight(&self) -> impl Iterator<Item = &(u64, u64)> {
        self.committed.iter().chain([&self.tail]).flat_map(|stage| &stage.in_flight)
    }

    fn fill(&mut self, slot: Slot, tile: Vec<Lane>) -> Interpreted {
        require(self.is_reserved == self.has_producer, "a fetch into a stage that is not reserved")?;
        require(self.tail.tiles.insert(slot, tile).is_none(), "two fetches into one slot of a stage")
    }
}

impl Interpreter<'_> {
    /// A producer runs to its end first, which its body cannot tell from running beside it.
    pub(super) fn pipeline(&mut self, lead: u32, producer: &[Inst], body: &[Inst]) -> Interpreted<Flow> {
        let has_producer = !producer.is_empty();
        self.queue = Some(Queue { lead: lead as usize, has_producer, ..Queue::default() });
        if has_producer {
            require(!self.state.memory.is_touched(), "a producer that starts without a barrier")?;
            for inst in producer {
                require(matches!(self.inst(inst)?, Flow::Next), "a producer that ends the program")?;
            }
            self.state.memory.barrier();
        }
        let (flow, queue) = (self.block(body)?, self.queue.take().unwrap_or_default());
        let is_empty = queue.committed.iter().chain([&queue.tail]).all(|stage| stage.tiles.is_empty());
        require(is_empty || matches!(flow, Flow::Return), "a fetch that is never awaited").map(|()| flow)
    }

    /// Runs an operation on the queue, and gives its result.
    pub(super) fn queued(&mut self, op: &Op) -> Interpreted<Vec<Lane>> {
        match *op {
            Op::Take(slot) => return self.take(slot),
            Op::Describe { slot, matrix } => return Ok(vec![Lane::exactly(self.describe(slot, matrix)?)]),
            Op::Fetch { slot, access, is_whole, .. } => {
                require(!is_whole || self.is_whole(access)?, "a whole fetch that is not aligned")?;
                let (tile, addresses) = self.read_padded(access)?;
                let queue = self.queue()?;
                queue
                    .tail
                    .in_flight
                    .extend(addresses.into_iter().map(|at| (at, access.element.bytes().into())));
                queue.fill(slot, tile)?;
            }
            Op::FetchBox { slot, row, col } => {
                let tile = self.read_box(slot, self.scalar(row)?, self.scalar(col)?)?;
                self.queue()?.fill(slot, tile)?;
            }
            Op::Reserve => {
                require(!std::mem::replace(&mut self.queue()?.is_reserved, true), "a stage reserved twice")?
            }
            Op::Commit => {
                let queue = self.queue()?;
                require(
                    std::mem::take(&mut queue.is_reserved) == queue.has_producer,
                    "a commit with no reserve",
                )?;
                queue.committed.push_back(std::mem::take(&mut queue.tail));
                require(
                    queue.has_producer || queue.committed.len() <= queue.lead,
                    "more stages than the lead",
                )?;
            }
            Op::Await => {
                let queue = self.queue()?;
                let is_in_step = queue.committed.len() == queue.lead && queue.tail.tiles.is_empty();
                require(queue.has_producer || is_in_step, "an await that is not `lead` stages behind")?;
                queue.current = queue.committed.pop_front().ok_or("an await for a stage that never comes")?;
                if !queue.has_producer {
                    self.state.memory.barrier();
                }
            }
            Op::Drain => {
                let Queue { committed, tail, .. } = self.queue()?;
                committed.iter_mut().chain([tail]).for_each(|stage| stage.in_flight.clear());
                self.state.memory.barrier();
            }
            _ => unreachable!("{op:?} is no operation of a pipeline"),
        }
        Ok(Vec::new())
    }

    pub(super) fn take(&mut self, slot: Slot) -> Interpreted<Vec<Lane>> {
        Ok(self.queue()?.current.tiles.get(&slot).ok_or("a read of a slot that was not fetched")?.clone())
    }

    pub(super) fn check_drained(&self) -> Interpreted {
        require(
            self.queue.iter().flat_map(Queue::in_flight).next().is_none(),
            "a release with a fetch in flight",
        )
    }

    pub(super) fn check_not_fetching(&self, address: u64, element: Scalar) -> Interpreted {
        let overlaps =
            |&(at, size): &(u64, u64)| at < address + u64::from(element.bytes()) && address < at + size;
        require(
            !self.queue.iter().flat_map(Queue::in_flight).any(overlaps),
            "a write under a fetch in flight",
        )
    }

    fn is_whole(&self, access: Access) -> Interpreted<bool> {
        let lanes = access.lanes.ok_or("a fetch of a scalar")?;
        let Addressing::Rows { stride } = lanes.addressing else { return Ok(false) };
        let bytes = u64::from(access.element.bytes());
        let (stride, cols) = (self.scalar(stride)? * bytes, self.scalar(lanes.live.cols)? * bytes);
        let is_near = u64::from(lanes.shape.rows + 1) * stride < WHOLE_FETCH_SPAN;
        Ok(is_near && [self.scalar(access.base)?, stride, cols].into_iter().all(is_aligned))
    }

    /// Accepts what a tensor map can describe.
    fn describe(&mut self, slot: Slot, Matrix { base, stride, rows, cols }: Matrix) -> Interpreted<bool> {
        let [base, stride, rows, cols] = [base, stride, rows, cols].map(|value| self.scalar(value));
        let matrix @ [base, stride, rows, cols] = [base?, stride?, rows?, cols?];
        let fits = [rows, cols].iter().all(|count| (1..1 << 31).contains(count));
        let is_accepted = fits && is_aligned(base) && is_aligned(stride * u64::from(slot.element.bytes()));
        self.queue()?.matrices.extend(is_accepted.then_some((slot, matrix)));
        Ok(is_accepted)
    }

    fn read_box(&mut self, slot: Slot, top: u64, left: u64) -> Interpreted<Vec<Lane>> {
        let [base, stride, rows, cols] = *self.queue()?.matrices.get(&slot).ok_or("a box of no matrix")?;
        let bytes = u64::from(slot.element.bytes());
        require(is_aligned(left * bytes), "a box that starts at an unaligned column")?;
        let lane = |index: u32| {
            let (row, col) =
                (top + u64::from(index / slot.shape.cols), left + u64::from(index % slot.shape.cols));
            if row >= rows || col >= cols {
                return Ok(Lane::exactly(0_u8));
            }
            self.state.memory.read(base + (row * stride + col) * bytes, slot.element)
        };
        (0..slot.shape.lanes()).map(lane).collect()
    }

    fn queue(&mut self) -> Interpreted<&mut Queue> {
        Ok(self.queue.as_mut().ok_or("no pipeline is running")?)
    }
}

fn is_aligned(bytes: u64) -> bool {
    bytes.is_multiple_of(WHOLE_FETCH_ALIGNMENT.into())
}

fn require(holds: bool, otherwise: &str) -> Interpreted {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
