//! Software pipelines, which load tiles into shared memory some rounds before a loop uses them.

use super::{Label, Scalar, Shape, Value};

/// What base addresses, strides and live columns are multiples of, in bytes, in a fetch that `is_whole`.
pub const WHOLE_FETCH_ALIGNMENT: u32 = 16;
/// In a fetch that `is_whole`, the stride in bytes times one more than the slot's rows is less than this.
pub const WHOLE_FETCH_SPAN: u64 = 1 << 31;

/// One tile of each stage of a pipeline.
///
/// A pipeline is a queue of *stages*, and each stage holds one tile for each slot. Fetches fill the tail stage, and
/// a `Commit` ends it. An `Await` makes the head stage the current one, which `Take` and
/// [`Source::Shared`](super::Source::Shared) read. So `lead + 1` stages exist at most. A pipeline has one of two forms.
///
/// In the **interleaved form**, the producer is empty and all threads do everything. Exactly `lead` stages are
/// committed and not yet awaited at each `Await`, and no stage is half filled there:
///
/// ```text
/// %sum: f32[64, 64] = pipeline @0 (f16[64, 32], f16[32, 64]) lead 2 {
///     ... twice: fetch $0, fetch $1, commit
///     loop (...) {
///         await
///         ... fetch $0 and fetch $1, if there is a round that far ahead
///         commit
///         %next: f32[64, 64] = dot (shared $0) by (shared $1) onto %acc
///         ...
/// ```
///
/// In the **producer form**, other threads run the producer beside the body. It holds scalar arithmetic, control
/// flow, `Describe`, and `Reserve`, fetches and `Commit` for each stage. It never reaches a `Return`.
/// The body awaits every stage that the producer
/// commits, and touches no memory but the stages.
///
/// Pipelines do not nest. The body is left only by a `Break` to the pipeline's own label, when every fetch has been
/// awaited, or by the end of the program. Other threads may still be reading the current stage at that point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    /// The label of its pipeline.
    pub pipeline: Label,
    /// Its position among that pipeline's slots.
    pub index: u32,
    /// The tile's element type.
    pub element: Scalar,
    /// The tile's shape, as it is in memory.
    pub shape: Shape,
}

/// A matrix in memory, from which a producer fetches boxes. It does not change while the pipeline runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The address of its first element.
    pub base: Value,
    /// The distance between its rows, as a `u64` count of elements. It may be less than `cols`.
    pub stride: Value,
    /// A `u64`, which may be zero.
    pub rows: Value,
    /// A `u64`, which may be zero.
    pub cols: Value,
}
