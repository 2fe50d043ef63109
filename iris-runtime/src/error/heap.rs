//! Why an allocation can be refused.

use std::fmt;

use bytesize::ByteSize;

/// The heap has no room for an allocation. Every rank gets this from the same call, and the world can go on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapFull {
    /// The bytes asked for.
    pub requested: u64,
    /// The bytes not in use.
    pub free: u64,
    /// The most free bytes in one piece.
    pub largest_free: u64,
    /// The bytes of buffers that some ranks have dropped and others still hold.
    pub partly_dropped: u64,
    /// The heap's size.
    pub capacity: u64,
}

impl fmt::Display for HeapFull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { requested, free, largest_free, partly_dropped, capacity } = self;
        write!(
            f,
            "the symmetric heap is full: {requested} bytes ({}) were requested, and {free} bytes of {} are free",
            ByteSize(requested),
            ByteSize(capacity)
        )?;
        if largest_free < free {
            write!(f, ", at most {largest_free} in one piece")?;
        }
        if partly_dropped > 0 {
            write!(f, "; {partly_dropped} more are in buffers that only some ranks have dropped")?;
        }
        f.write_str(". Raise IRIS_HEAP_SIZE, or drop buffers on every rank")
    }
}

impl std::error::Error for HeapFull {}
