//! How a buffer can be misused.

use crate::shape::Shape;

/// A buffer was asked for something that its shape, or its place, does not allow. The world can go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BufferError {
    /// The size in bytes overflows.
    #[error("a buffer of {shape:?} {element} is too large: its size in bytes overflows")]
    TooLarge {
        /// The shape asked for.
        shape: Shape,
        /// The element type.
        element: &'static str,
    },
    /// A sub-view does not lie within its buffer.
    #[error("{axis} {start}..{end} are out of range for a buffer of shape {shape:?}")]
    OutOfRange {
        /// `elements`, `rows` or `columns`.
        axis: &'static str,
        /// The first index asked for.
        start: u128,
        /// One more than the last.
        end: u128,
        /// The buffer's shape.
        shape: Shape,
    },
    /// Two things that must have as many elements do not.
    #[error("a buffer of shape {shape:?} does not have as many elements as {other:?}")]
    Length {
        /// The buffer's shape.
        shape: Shape,
        /// The host slice's, or the new shape.
        other: Shape,
    },
    /// A block with gaps between its rows was used as one run of elements.
    #[error(
        "a block of shape {shape:?} whose rows are {stride} elements apart is not contiguous; \
         pass it as a Matrix, or take one row"
    )]
    NotContiguous {
        /// The block's shape.
        shape: Shape,
        /// The distance between its rows.
        stride: usize,
    },
    /// A launch was given memory of another context.
    #[error("{buffer} belongs to another context; a kernel takes only those of the rank that launches it")]
    OtherContext {
        /// The argument, as `Debug` prints it.
        buffer: String,
    },
    /// A random constructor was given parameters that describe no distribution.
    #[error("cannot draw random values: {problem}")]
    Distribution {
        /// What is wrong with them.
        problem: String,
    },
}
