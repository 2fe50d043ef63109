//! What stands in for MPI in a build without it: types that have no values.

use std::time::Duration;

use crate::WorldError;

type Result<T> = std::result::Result<T, WorldError>;

pub enum Communicator {}
pub(crate) enum Duplicate {}
pub(super) enum Request {}

#[expect(dead_code, reason = "only MPI makes one")]
pub(super) enum Outcome {
    Done(usize),
    Truncated,
}

pub(super) struct Arrival {
    request: Request,
    pub(super) from: usize,
    pub(super) bytes: usize,
}

impl Communicator {
    pub(super) fn of_world(_: Duration) -> Result<Duplicate> {
        Err(WorldError::Mpi { cause: "this program was built without the cargo feature `mpi`".into() })
    }

    pub(super) fn is_usable_here(&self) -> bool {
        match *self {}
    }

    pub(super) fn takes_any_thread(&self) -> bool {
        match *self {}
    }

    pub(super) fn close(&self) {}

    pub(super) fn abort(&self) {}

    pub(super) fn place(&self) -> Result<(usize, usize)> {
        match *self {}
    }

    pub(super) fn max_tag(&self) -> Result<usize> {
        match *self {}
    }

    pub(super) unsafe fn send(&self, _: *const [u8], _: usize, _: usize, _: bool) -> Result<Request> {
        match *self {}
    }

    pub(super) unsafe fn receive(&self, _: *mut [u8], _: usize, _: usize) -> Result<Request> {
        match *self {}
    }

    pub(super) fn probe(&self, _: Option<usize>, _: usize) -> Result<Option<Arrival>> {
        match *self {}
    }

    pub(super) unsafe fn all_gather(&self, _: *const [u8], _: *mut [u8]) -> Result<Request> {
        match *self {}
    }

    pub(super) fn barrier(&self) -> Result<Request> {
        match *self {}
    }

    pub(super) fn before_the_end(&self, _: Box<dyn FnOnce() + Send>) -> Result<()> {
        match *self {}
    }

    pub(super) fn give_up(&self) {}
}

impl Duplicate {
    pub(super) fn poll(&mut self) -> Result<Option<Communicator>> {
        match *self {}
    }
}

impl Request {
    pub(super) fn poll(&mut self) -> Result<Option<Outcome>> {
        match *self {}
    }
}

impl Arrival {
    pub(super) unsafe fn receive(self, _: *mut [u8]) -> Result<Request> {
        Ok(self.request)
    }
}
