//! The table of what each operation does besides computing its results.
//!
//! The passes ask this table, and keep no lists of operations of their own. The match has no catch-all arm, so a new
//! operation does not compile until it has a row.

use super::{Access, AtomicOp, BinaryOp, Inst, Kernel, Op, Ordering, Shape, SpinStep, UnaryOp};

/// The effects of one operation, without those of the blocks inside it. The default is a pure scalar operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// How it treats the lanes of tiles.
    pub class: Class,
    /// Whether it is cheap enough to run more often than the kernel asks.
    pub cost: Cost,
    /// The memory that it may read.
    pub reads: Option<Region>,
    /// The memory that it may write.
    pub writes: Option<Region>,
    /// How it orders the program's other accesses. `None` unless it is an atomic, a fence, a wait or has a barrier.
    pub ordering: Option<Ordering>,
    /// It may record a fault.
    pub faults: bool,
    /// It may end the program.
    pub exits: bool,
    /// It may wait for another program: a `Wait`, a `Poll`, or the end of a round of a spin loop.
    pub waits: bool,
    /// No other operation with an effect may move across it.
    pub is_pinned: bool,
    /// It is a loop or refers to one, so a pass must not duplicate it.
    pub is_unique: bool,
    /// Only fusion and the passes after it create it.
    pub is_post_fusion: bool,
}

/// How freely a pass may run a pure operation more often than the kernel asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// On scalars it costs less than a branch, so it may run even where its result is not needed.
    Trivial,
    /// Computing a tile again costs less than storing it.
    Cheap,
    /// It should run only as often as the kernel asks.
    #[default]
    High,
}

/// How an operation treats the lanes of tiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// None of the below, so fusion leaves it outside its groups.
    #[default]
    Other,
    /// Looks up a scalar that describes the launch or a peer.
    Lookup,
    /// Each lane of the result depends only on the same lane of the operands, which may all be scalars.
    Arithmetic,
    /// Each lane of the result depends only on its own position and on scalars.
    Position,
    /// Loads, stores or checks each lane of this shape separately.
    Lanewise(Shape),
    /// Moves or combines values between lanes, so it needs its whole tile.
    CrossLane,
}

/// The memory that an operation reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The elements of this access.
    Access(Access),
    /// The one word that a wait polls.
    Polled,
    /// Any address, accessed by any thread.
    Unknown,
    /// A pipeline's current stage, which only an `Await` changes.
    Stage,
}

impl Op {
    /// The operation's row of the table.
    pub fn effects(&self) -> Effects {
        let none = Effects::default();
        let pinned = Effects { is_pinned: true, ..none };
        let waiting = Effects { faults: true, exits: true, waits: true, ..pinned };
        let arithmetic = |cost| Effects { class: Class::Arithmetic, cost, ..none };
        let lanewise =
            |shape: Option<Shape>| Effects { class: shape.map_or(Class::Other, Class::Lanewise), ..none };
        match *self {
            Op::Ring | Op::RingCounters | Op::Disjoint(_) => none,
            Op::Offset { .. } => Effects { cost: Cost::Trivial, ..none },
            Op::Query(_) => Effects { class: Class::Lookup, cost: Cost::Trivial, ..none },
            Op::Reach(_) | Op::LacksAtomics(_) | Op::Translate { .. } => {
                Effects { class: Class::Lookup, ..none }
            }
            Op::Unary(
                UnaryOp::Sqrt | UnaryOp::Exp | UnaryOp::Log | UnaryOp::Tanh | UnaryOp::ApproxExp2,
                _,
            )
            | Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..) => arithmetic(Cost::High),
            Op::Unary(..) => arithmetic(Cost::Cheap),
            Op::Binary(..)
            | Op::Compare(..)
            | Op::Fma(..)
            | Op::Cast(_)
            | Op::Bitcast(_)
            | Op::Select { .. } => arithmetic(Cost::Trivial),
            Op::Iota(_) | Op::Within { .. } => Effects { class: Class::Position, cost: Cost::Cheap, ..none },
            Op::Permute { .. } | Op::Repack { .. } | Op::Reduce { .. } => {
                Effects { class: Class::CrossLane, ..none }
            }
            Op::Dot(dot) => Effects {
                class: Class::CrossLane,
                reads: dot
                    .reads_memory()
                    .then_some(Region::Unknown)
                    .or(dot.reads_stage().then_some(Region::Stage)),
                ..none
            },
            Op::Load { access, .. } => {
                Effects { reads: Some(Region::Access(access)), ..lanewise(access.shape()) }
            }
            Op::Store { access, .. } => {
                Effects { writes: Some(Region::Access(access)), ..lanewise(access.shape()) }
            }
            Op::Atomic { access, op, ordering, .. } => Effects {
                reads: (!matches!(op, AtomicOp::Store(_))).then_some(Region::Access(access)),
                writes: (op != AtomicOp::Load).then_some(Region::Access(access)),
                ordering: Some(ordering),
                ..pinned
            },
            Op::Fence { ordering, .. } => Effects { ordering: Some(ordering), ..pinned },
            Op::Barrier => Effects { ordering: Some(Ordering::AcqRel), is_post_fusion: true, ..pinned },
            Op::Wait { .. } => {
                Effects { reads: Some(Region::Polled), ordering: Some(Ordering::Acquire), ..waiting }
            }
            Op::Poll { access, ordering, .. } => Effects {
                reads: Some(Region::Access(access)),
                ordering: Some(ordering),
                waits: true,
                ..pinned
            },
            Op::Spin { step: SpinStep::Repeat(_), .. } => Effects { is_unique: true, ..waiting },
            Op::Spin { .. } | Op::Loop { .. } => Effects { is_unique: true, ..pinned },
            Op::Check { .. } => Effects { faults: true, exits: true, ..none },
            Op::Report { lanes, .. } => Effects { faults: true, ..lanewise(lanes.map(|(shape, _)| shape)) },
            Op::LeaveIfFaulted | Op::Return => Effects { exits: true, ..pinned },
            Op::Clock | Op::Scope { .. } | Op::If { .. } | Op::Break { .. } | Op::Continue { .. } => pinned,
            Op::Fused { .. } => Effects { is_post_fusion: true, ..pinned },
            Op::Pipeline { .. } => Effects { is_unique: true, ..pinned },
            Op::Fetch { .. } | Op::FetchBox { .. } => Effects { reads: Some(Region::Unknown), ..pinned },
            Op::Describe { .. } | Op::Reserve | Op::Commit => pinned,
            Op::Await | Op::Drain => Effects { ordering: Some(Ordering::Acquire), ..pinned },
            Op::Take(_) => Effects { class: Class::CrossLane, reads: Some(Region::Stage), ..none },
        }
    }

    /// Whether the result depends only on the operands, and the operation has no effect.
    pub fn is_pure(&self) -> bool {
        !self.has_side_effect() && self.effects().reads.is_none()
    }

    /// Whether the operation must run even if its results are unused. A plain load need not.
    pub fn has_side_effect(&self) -> bool {
        let effects @ Effects { class, cost, reads, .. } = self.effects();
        effects != Effects { class, cost, reads, ..Effects::default() }
    }
}

impl Kernel {
    /// The shape of `inst`, if it works on a tile lane by lane. Fusion puts exactly these instructions in groups.
    pub fn lanewise_shape(&self, inst: &Inst) -> Option<Shape> {
        match inst.op.effects().class {
            Class::Lanewise(shape) => Some(shape),
            Class::Arithmetic | Class::Position => self.type_of(*inst.results.first()?).shape,
            Class::Other | Class::Lookup | Class::CrossLane => None,
        }
    }
}
