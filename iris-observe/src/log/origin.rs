//! Which rank a line or a range belongs to.

use std::fmt;

use super::History;

/// A rank of a world. It is always passed, never guessed from the thread, so it is right on any thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub world: u64,
    rank: u32,
    world_size: u32,
}

impl Origin {
    /// For what happens before a rank knows its place, or outside any rank.
    pub const UNKNOWN: Self = Self { world: 0, rank: 0, world_size: 0 };

    /// `world` is the same on all ranks of a world, and differs between worlds.
    #[doc(hidden)]
    pub const fn new(world: u64, rank: usize, world_size: usize) -> Self {
        Self { world, rank: rank as u32, world_size: world_size as u32 }
    }

    /// The rank, if known.
    pub fn rank(self) -> Option<usize> {
        self.world_size().map(|_| self.rank as usize)
    }

    /// The number of ranks, if known.
    pub fn world_size(self) -> Option<usize> {
        (self.world_size != 0).then_some(self.world_size as usize)
    }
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

    /// Where its rank notes its calls. With none, the calls inside an entry point are noted in its place.
    #[doc(hidden)]
    fn history(&self) -> Option<&History> {
        None
    }
}

impl Source for Origin {
    fn origin(&self) -> Origin {
        *self
    }
}

impl<T: Source + ?Sized> Source for &T {
    fn origin(&self) -> Origin {
        T::origin(self)
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        T::history(self)
    }
}

impl<T: Source + ?Sized> Source for &mut T {
    fn origin(&self) -> Origin {
        T::origin(self)
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        T::history(self)
    }
}

impl<T: Source + ?Sized> Source for std::sync::Arc<T> {
    fn origin(&self) -> Origin {
        T::origin(self)
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        T::history(self)
    }
}
