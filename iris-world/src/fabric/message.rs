//! A message on its way, with the memory that MPI is using for it.

use std::{mem, ptr};

use super::mpi::{Arrival, Communicator, Outcome, Request};
use crate::error::WorldError;

/// Memory that MPI may use for as long as its owner lives.
///
/// # Safety
/// The bytes must be valid for that long, and stay where they are when the owner moves.
pub unsafe trait Memory {
    /// Where the bytes are.
    fn bytes(&mut self) -> *mut [u8];
}

// SAFETY: the vector is not resized while a message holds it.
unsafe impl Memory for Vec<u8> {
    fn bytes(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), self.len())
    }
}

/// MPI cannot be made to let go of a message, so dropping one before it has ended leaks its memory.
pub(crate) struct Message<M> {
    request: Request,
    /// `None` once the message has ended.
    memory: Option<M>,
    pub peer: usize,
    /// The length that a receive expects.
    expected: Option<usize>,
}

impl<M: Memory> Message<M> {
    /// Starts to send. With `is_confirmed` the message ends only once the peer has taken it.
    pub fn send(
        on: &Communicator,
        mut memory: M,
        peer: usize,
        tag: usize,
        is_confirmed: bool,
    ) -> Result<Self, WorldError> {
        // SAFETY: the message keeps the memory until the request has ended.
        let request = unsafe { on.send(memory.bytes(), peer, tag, is_confirmed) }?;
        Ok(Self { request, memory: Some(memory), peer, expected: None })
    }

    /// Starts to receive exactly as many bytes as `memory` has.
    pub fn receive(on: &Communicator, mut memory: M, peer: usize, tag: usize) -> Result<Self, WorldError> {
        let room = memory.bytes();
        // SAFETY: the message keeps the memory until the request has ended.
        let request = unsafe { on.receive(room, peer, tag) }?;
        Ok(Self { request, memory: Some(memory), peer, expected: Some(room.len()) })
    }

    /// The memory, once the message has ended.
    pub fn poll(&mut self) -> Result<Option<M>, WorldError> {
        let Some(outcome) = self.request.poll()? else { return Ok(None) };
        let memory = self.memory.take();
        let sent = match (outcome, self.expected) {
            (Outcome::Done(bytes), Some(expected)) if bytes != expected => bytes.to_string(),
            (Outcome::Truncated, _) => "more".into(),
            _ => return Ok(memory),
        };
        let (peer, expected) = (self.peer, self.expected.unwrap_or_default());
        let cause = format!(
            "{expected} bytes were expected from rank {peer}, which sent {sent}; every rank must make the same calls"
        );
        Err(WorldError::Mpi { cause })
    }
}

impl Message<Vec<u8>> {
    /// Starts to receive a message that a probe has found, whatever its length.
    pub fn accept(arrival: Arrival) -> Result<Self, WorldError> {
        let (mut memory, peer) = (vec![0; arrival.bytes], arrival.from);
        // SAFETY: the message keeps the memory until the request has ended.
        let request = unsafe { arrival.receive(memory.bytes()) }?;
        Ok(Self { request, memory: Some(memory), peer, expected: None })
    }
}

impl<M> Drop for Message<M> {
    fn drop(&mut self) {
        mem::forget(self.memory.take());
    }
}
