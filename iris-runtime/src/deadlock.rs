//! For libraries whose kernels wait for peers: counts their calls, so that a hang becomes an error that names them.
//!
//! The host cannot see what a kernel waits for. But if one rank has made a call that another has not, and that other
//! rank waits for the first, neither can go on: that is a [`WorldError::Deadlock`](crate::WorldError::Deadlock).

use iris_lang::lang::Rank;
use iris_world::GroupCounter;
pub use iris_world::Peers;

use crate::context::Context;
use crate::error::Result;
use crate::stream::Stream;

/// Counts the calls of one group of ranks. [`Context::call_counter`] makes it.
pub struct CallCounter(GroupCounter);

impl Context {
    /// Starts to count the calls of a new group, on the default stream. All `members` are on this host, and each calls
    /// this between the same two collective calls.
    ///
    /// A call is a word of the library's choice, which `describe` puts into words for errors. `uncounted` is for waits
    /// that start inside a kernel: given a member's index, it returns the call in which that member waits for this rank.
    pub fn call_counter(
        &self,
        members: &[Rank],
        describe: fn(u64) -> String,
        uncounted: impl Fn(usize) -> Option<u64> + Send + Sync + 'static,
    ) -> Result<CallCounter> {
        let members: Vec<_> = members.iter().map(|member| member.index()).collect();
        Ok(CallCounter(self.world().group_counter(&members, describe, Box::new(uncounted))?))
    }
}

impl CallCounter {
    /// Counts a call that this rank is about to queue, and that `peers` must answer with calls of their own. One thread
    /// at a time may count.
    ///
    /// # Panics
    /// If `peers` is an index past the group's members.
    #[inline]
    #[track_caller]
    pub fn count(&self, peers: Peers, call: u64) {
        self.0.count(peers, call);
    }

    /// Says where later calls are queued. Only calls on the default stream hold up the rank's host collectives.
    pub fn set_stream(&self, stream: &Stream) {
        self.0.set_on_default_stream(stream.is_default);
    }
}
