//! What identifies a job, a world and a version of the protocol.

use std::hash::{BuildHasher, RandomState};

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

/// Ranks must agree on this. Any release may change the messages or the control block, so it is Iris's version.
pub(crate) const PROTOCOL: &str = env!("CARGO_PKG_VERSION");

/// Tells one job of this user from the others. Only half of its bits show in a socket's address, which anyone can
/// list. A rank must present all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobId(u128);

impl JobId {
    /// Hashes `text` with FNV-1a. The standard library's hash may differ between programs from different compilers.
    pub fn new(text: &str) -> Self {
        const BASIS: u128 = 0x6c62272e_07bb0142_62b82175_6295c58d;
        const PRIME: u128 = (1 << 88) + 0x13b;
        Self(text.bytes().fold(BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME)))
    }

    /// The abstract socket address that this job uses for `purpose`.
    pub fn address(self, purpose: &str) -> SocketAddrUnix {
        let (user, half) = (rustix::process::geteuid().as_raw(), (self.0 >> 64) as u64 ^ self.0 as u64);
        SocketAddrUnix::new_abstract_name(format!("iris/{user}/{half:016x}/{purpose}").as_bytes())
            .expect("the name is far shorter than a socket address")
    }
}

/// A random number: the standard library keys its hash from the system's source of randomness.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
