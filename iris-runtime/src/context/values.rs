//! The collectives of host values.

use std::any::type_name;

use iris_lang::lang::Rank;
use iris_macros::entry;
use iris_world::{Operation, WorldError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::encoding;
use crate::error::Result;

impl Context {
    /// Gives every rank the `value` of `root`; the others' are ignored. Collective.
    ///
    /// A value may take 8 MiB, serialised. This does not wait for queued kernels.
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T, root: Rank) -> Result<T> {
        self.broadcast_value(true, value, root)
    }

    /// As [`broadcast`](Self::broadcast), where `root` may take any time to call it, as a server's first rank does
    /// between requests. Until then the others have no deadline and log no warning. They still hear at once of a rank
    /// that fails or leaves. Collective.
    ///
    /// ```
    /// # extern crate iris_runtime as iris;
    /// # iris::run_ranks(2, |ctx| {
    /// # let (front, mut requests) = (ctx.rank_at(0)?, ["a", "b"].map(String::from).into_iter());
    /// loop {
    ///     let request = if ctx.rank() == front { requests.next() } else { None };
    ///     let Some(request) = ctx.broadcast_without_deadline(request, front)? else { break };
    ///     // Serve it, with the usual deadlines.
    /// }
    /// # Ok(()) })?;
    /// # Ok::<(), iris::Error>(())
    /// ```
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn broadcast_without_deadline<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        root: Rank,
    ) -> Result<T> {
        self.broadcast_value(false, value, root)
    }

    fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        has_deadline: bool,
        value: T,
        root: Rank,
    ) -> Result<T> {
        let operation = Operation::new("broadcast").of(type_name::<T>()).rooted(root.index());
        let payload = if root == self.rank() { self.encode(&value)? } else { Vec::new() };
        let guard = self.world().begin_collective()?;
        let mut guard = if has_deadline { guard } else { guard.without_deadline_for(root.index()) };
        let payloads = guard.all_gather(operation, &payload)?;
        decode(&payloads[self.rank_at(root.index())?.index()])
    }

    /// Gives every rank the `value` of each, in order of rank. Collective.
    ///
    /// A value may take 8 MiB, serialised. This does not wait for queued kernels.
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.gather_values(Operation::new("all_gather").of(type_name::<T>()), value)
    }

    /// As [`all_gather`](Self::all_gather), for a library whose users know the call by another name. Errors and
    /// the report of a hang show `name`.
    pub fn all_gather_named<T: Serialize + DeserializeOwned>(
        &self,
        name: &'static str,
        value: T,
    ) -> Result<Vec<T>> {
        self.gather_values(Operation::new(name), value)
    }

    fn gather_values<T: Serialize + DeserializeOwned>(
        &self,
        operation: Operation,
        value: T,
    ) -> Result<Vec<T>> {
        let payload = self.encode(&value)?;
        let payloads = self.world().begin_collective()?.all_gather(operation, &payload)?;
        payloads.iter().map(|payload| decode(payload)).collect()
    }

    /// A failure ends the world, because the peers are about to wait for this value.
    fn encode<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<u8>> {
        encoding::encode(value).map_err(|error| self.world().fail(bad_value::<T>(error)).into())
    }
}

fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    encoding::decode(payload).map_err(|error| bad_value::<T>(error).into())
}

fn bad_value<T>(error: encoding::Error) -> WorldError {
    WorldError::Value { type_name: type_name::<T>().into(), cause: error.to_string() }
}
