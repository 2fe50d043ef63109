//! Which rank a line or a range belongs to.

use std::fmt;

use super::History;

/// A rank of a world. It is always passed explicitly, so it is right on any thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    world: u64,
    rank: u32,
    world_size: u32,
}

impl Origin {
    /// For what happens before a rank knows its number, or outside any rank.
    pub const UNKNOWN: Self = Self { world: 0, rank: 0, world_size: 0 };

    /// The rank, if known.
    pub fn rank(self) -> Option<usize> {
        self.world_size().map(|_| self.rank as usize)
    }

    /// The number of ranks, if known.
    pub fn world_size(self) -> Option<usize> {
        (self.world_size != 0).then_some(self.world_size as usize)
    }
}

/// The origin of a rank. `world_id` is the same on all ranks of a world, and differs between worlds.
pub const fn origin_of(world_id: u64, rank: usize, world_size: usize) -> Origin {
    Origin { world: world_id, rank: rank as u32, world_size: world_size as u32 }
}

/// The id that [`origin_of`] was given.
pub fn world_id(origin: Origin) -> u64 {
    origin.world
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.world_size {
            0 => f.write_str("?/?"),
            world_size => write!(f, "{}/{world_size}", self.rank),
        }
    }
}

/// Something that belongs to a rank, such as a context or a stream.
pub trait Source {
    /// The rank it belongs to.
    fn origin(&self) -> Origin;

    /// Its rank's history of calls. A type that wraps a context or a stream should forward this. Without a history, the
    /// report of a hang shows the calls that an entry point makes, and not the entry point itself.
    fn history(&self) -> Option<&History> {
        None
    }
}

impl Source for Origin {
    fn origin(&self) -> Origin {
        *self
    }
}

macro_rules! forward_source {
    ($($pointer:ty),*) => {$(
        impl<T: Source + ?Sized> Source for $pointer {
            fn origin(&self) -> Origin {
                T::origin(self)
            }

            #[inline]
            fn history(&self) -> Option<&History> {
                T::history(self)
            }
        }
    )*};
}

forward_source!(&T, &mut T, std::sync::Arc<T>);
