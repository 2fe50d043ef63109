//! Memory that knows which of its bytes are unspecified, and which threads have touched them since a barrier.

use iris_compiler::ir::{Scalar, Shape};

use super::lane::{Known, Lane};
use super::{Interpreted, number};

pub struct Memory {
    pub bytes: Vec<u8>,
    uncertainties: Vec<Uncertainty>,
    /// For each byte, who read it and who wrote it.
    touched: Vec<[Option<Thread>; 2]>,
    /// The bytes that a thread has touched since the last barrier.
    dirty: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Uncertainty {
    None,
    /// The byte at this position of a NaN of this type, whose sign and payload are unspecified.
    Nan(Scalar, u8),
    Unspecified,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thread {
    Leader,
    Lane(Shape, u32),
    Several,
}

impl Memory {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self {
            uncertainties: vec![Uncertainty::None; bytes.len()],
            touched: vec![[None; 2]; bytes.len()],
            dirty: Vec::new(),
            bytes,
        }
    }

    fn range(&self, address: u64, element: Scalar) -> Interpreted<std::ops::Range<usize>> {
        let (start, size) = (address as usize, element.bytes() as usize);
        let is_valid = start.is_multiple_of(size) && start <= self.bytes.len() - size;
        if is_valid { Ok(start..start + size) } else { Err(format!("an access to a {element} at {address}")) }
    }

    pub fn read(&self, address: u64, element: Scalar) -> Interpreted<Lane> {
        let range = self.range(address, element)?;
        let bits = little_endian(&self.bytes[range.clone()]);
        let lane = Lane::exactly(if element == Scalar::Bool { bits.min(1) } else { bits });
        if self.nan_at(range.start) == Some(element) {
            return Ok(Lane { known: Known::Nan, ..lane });
        }
        Ok(lane.unless(self.uncertainties[range].iter().any(|uncertainty| *uncertainty != Uncertainty::None)))
    }

    pub fn write(&mut self, address: u64, element: Scalar, lane: Lane) -> Interpreted {
        for (index, at) in self.range(address, element)?.enumerate() {
            self.bytes[at] = lane.bits.to_le_bytes()[index];
            self.uncertainties[at] = match lane.known {
                Known::Exactly => Uncertainty::None,
                Known::Nan => Uncertainty::Nan(element, index as u8),
                Known::Not => Uncertainty::Unspecified,
            };
        }
        Ok(())
    }

    /// The type of the whole NaN that starts at `start`.
    fn nan_at(&self, start: usize) -> Option<Scalar> {
        let Uncertainty::Nan(scalar, 0) = self.uncertainties[start] else { return None };
        let is_whole = (0..scalar.bytes() as u8)
            .all(|at| self.uncertainties[start + usize::from(at)] == Uncertainty::Nan(scalar, at));
        is_whole.then_some(scalar)
    }

    /// Notes one operation's accesses, and fails if any could overtake an earlier one by another thread.
    pub fn touch(&mut self, accesses: &[(Thread, u64)], element: Scalar, writes: bool) -> Interpreted {
        let bytes = || {
            let size = u64::from(element.bytes());
            accesses.iter().flat_map(move |&(thread, address)| {
                (address..address + size).map(move |at| (thread, at as usize))
            })
        };
        for (thread, at) in bytes() {
            let [reader, writer] = self.touched[at];
            if let Some(other) =
                [reader.filter(|_| writes), writer].into_iter().flatten().find(|other| *other != thread)
            {
                return Err(format!("a race on byte {at} between {thread:?} and {other:?}"));
            }
        }
        for (thread, at) in bytes() {
            self.dirty.push(at);
            let who = &mut self.touched[at][usize::from(writes)];
            *who = Some(if who.is_none_or(|other| other == thread) { thread } else { Thread::Several });
        }
        Ok(())
    }

    /// Whether a thread has touched a byte since the last barrier.
    pub fn is_touched(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn barrier(&mut self) {
        self.dirty.drain(..).for_each(|at| self.touched[at] = [None; 2]);
    }

    /// Describes the first place where `actual` is not what this memory allows.
    pub fn difference(&self, actual: &[u8]) -> Option<String> {
        const CHUNK: usize = 16;
        let differs = |start: &usize| self.bytes[*start..][..CHUNK] != actual[*start..][..CHUNK];
        let is_wrong = |at: &usize| match self.nan_at(*at) {
            Some(scalar) => !number::is_nan(scalar, little_endian(&actual[*at..][..scalar.bytes() as usize])),
            None => self.uncertainties[*at] == Uncertainty::None && self.bytes[*at] != actual[*at],
        };
        let chunks = (0..actual.len()).step_by(CHUNK).filter(differs);
        let at = chunks.flat_map(|start| start..start + CHUNK).find(is_wrong)?;
        let start = at - at % CHUNK;
        let [expected, actual] = [&self.bytes[..], actual].map(|bytes| &bytes[start..][..CHUNK]);
        Some(format!(
            "byte {at} is wrong. From byte {start}:\nexpected {expected:02x?}\n   found {actual:02x?}"
        ))
    }
}

fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u128::from(*byte))
}
