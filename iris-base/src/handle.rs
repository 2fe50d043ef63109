//! How one rank gives another access to its memory. A device makes the handle, and the world carries it.

use std::os::fd::OwnedFd;

/// Who will import the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Ranks of this process.
    Threads,
    /// Other processes of this host.
    Processes,
}

/// What a peer needs to map some memory.
#[derive(Debug)]
pub struct Handle {
    /// The part that can be copied: at most [`Handle::MAX_BYTES`].
    pub bytes: Vec<u8>,
    /// The part that must pass through a Unix socket.
    pub descriptor: Option<OwnedFd>,
}

impl Handle {
    /// The longest that [`bytes`](Self::bytes) can be.
    pub const MAX_BYTES: usize = 256;
}
