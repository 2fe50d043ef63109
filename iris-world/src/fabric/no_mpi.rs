//! What stands in for MPI in a build without it: types that have no values.

use std::time::Duration;

use crate::error::WorldError;

type Result<T> = std::result::Result<T, WorldError>;

pub(crate) enum Communicator {}
pub(crate) enum Duplicate {}
pub(crate) enum Request {}

#[expect(dead_code, reason = "only MPI makes one")]
pub(crate) enum Outcome {
    Done(usize),
    Truncated,
}

pub(crate) struct Arrival {
    request: Request,
    pub from: usize,
    pub bytes: usize,
}

impl Communicator {
    pub fn duplicate_world(_: Duration) -> Result<Duplicate> {
        Err(WorldError::Mpi { cause: "this program was built without the cargo feature `mpi`".into() })
    }

    pub fn is_usable_here(&self) -> bool {
        match *self {}
    }

    pub fn takes_any_thread(&self) -> bool {
        match *self {}
    }

    pub fn close(&self) {}

    pub fn abort(&self) {}

    pub fn rank_and_size(&self) -> Result<(usize, usize)> {
        match *self {}
    }

    pub fn max_tag(&self) -> Result<usize> {
        match *self {}
    }

    pub unsafe fn send(&self, _: *const [u8], _: usize, _: usize, _: bool) -> Result<Request> {
        match *self {}
    }

    pub unsafe fn receive(&self, _: *mut [u8], _: usize, _: usize) -> Result<Request> {
        match *self {}
    }

    pub fn probe(&self, _: Option<usize>, _: usize) -> Result<Option<Arrival>> {
        match *self {}
    }

    pub unsafe fn all_gather(&self, _: *const [u8], _: *mut [u8]) -> Result<Request> {
        match *self {}
    }

    pub fn barrier(&self) -> Result<Request> {
        match *self {}
    }

    pub fn before_finalize(&self, _: Box<dyn FnOnce() + Send>) -> Result<()> {
        match *self {}
    }

    pub fn never_finalize(&self) {}
}

impl Duplicate {
    pub fn poll(&mut self) -> Result<Option<Communicator>> {
        match *self {}
    }
}

impl Request {
    pub fn poll(&mut self) -> Result<Option<Outcome>> {
        match *self {}
    }
}

impl Arrival {
    pub unsafe fn receive(self, _: *mut [u8]) -> Result<Request> {
        Ok(self.request)
    }
}
