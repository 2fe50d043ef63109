//! Device addresses, and their translation to other ranks.

use iris_ir::ir::{Cause, Constant, Op, Scalar};
use iris_macros::{builtin, primitive};

use super::Rank;
use super::check::check;
use super::world::reach;
use crate::reference::{self, Program};
use crate::stage::{Data, Node, Parameter, Recorder, WordReader, WordWriter, staged};

/// An address in the device's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    raw: u64,
    /// On the reference device, the [`Program::run`] that was given the address. Elsewhere zero.
    run: u64,
}

#[primitive]
impl Address {
    /// The address `index` elements further on.
    pub fn offset(self, index: usize, element: Scalar) -> Self {
        let address = self;
        staged!(|recorder, address, index| recorder.offset(address.data, index.data, element));
        Self { raw: self.raw.wrapping_add(index.wrapping_mul(element.bytes() as usize) as u64), ..self }
    }

    /// The same offset in the heap of `rank`, which must be on this host. Every remote access comes through here.
    fn translate(self, rank: usize) -> Self {
        let address = self;
        staged!(|recorder, address, rank| {
            recorder.builder.value(Op::Translate { address: address.data, rank: rank.data }, Scalar::Ptr)
        });
        let heap_offset = Program::current().environment().peers[rank].heap_offset();
        Self { raw: self.raw.wrapping_add(heap_offset), ..self }
    }

    /// The address for the reference device to access. If host code kept it from another launch, the program faults.
    pub fn checked(self) -> usize {
        if self.run != Program::current().run {
            reference::exit_with_fault(stale_view(), [0; 2]);
        }
        self.raw as usize
    }
}

fn stale_view() -> Cause {
    Cause::Assertion("the view is not one of this launch's: host code has kept it from another".into())
}

impl Data for Address {
    fn dummy() -> Self {
        Self { raw: 0, run: 0 }
    }

    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
        Node::Scalar(match node {
            // A view's address has the view's own name.
            Node::Parameter(name) => {
                recorder.builder.param(name.strip_suffix(".data").unwrap_or(name), Scalar::Ptr)
            }
            // Every address of this launch comes from a parameter, so a comptime address is from another launch.
            Node::Known => {
                recorder.always_fault(stale_view());
                recorder.builder.constant(Constant::new(Scalar::Ptr, 0))
            }
            other => return other.clone(),
        })
    }
}

/// Where a view, a matrix or a place starts, and on which rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Base {
    pub data: Address,
    /// Whether the address came from [`Base::on`], and if so the rank. Only atomic updates read these two fields, so
    /// the passes remove them from other kernels.
    is_translated: bool,
    owner: usize,
}

impl Base {
    #[inline]
    pub fn new(address: u64) -> Self {
        Self { data: Address { raw: address, run: 0 }, is_translated: false, owner: 0 }
    }
}

#[builtin]
impl Base {
    /// The base `index` elements further on.
    pub fn offset(self, index: usize, element: Scalar) -> Self {
        Self { data: self.data.offset(index, element), ..self }
    }

    /// The same place on `peer`. A rank that is not on this host faults.
    pub fn on(self, peer: Rank) -> Self {
        let owner = peer.index();
        // One fault covers a rank outside the world and a rank on another host. The host tells the two apart.
        check(owner >= reach(owner), owner, 0_usize, Cause::RankOutOfRange);
        Self { data: self.data.translate(owner), is_translated: true, owner }
    }

    /// Faults, naming `operation`, if the memory is behind a link that could lose an atomic update.
    pub fn require_atomics(self, operation: &'static str) {
        check_link(self.is_translated, self.owner, operation);
    }
}

/// The reference device has nothing to check, because host memory supports every atomic operation.
#[primitive]
fn check_link(is_translated: bool, owner: usize, operation: &'static str) {
    staged!(|recorder, is_translated, owner| if !recorder.is_constant(is_translated.data, 0) {
        let lacks_atomics = recorder.builder.value(Op::LacksAtomics(owner.data), Scalar::Bool);
        let failed = recorder.and(is_translated.data, lacks_atomics);
        let details = [owner.data, recorder.builder.constant(0_u64)];
        recorder.check(failed, Cause::LinkWithoutAtomics(operation), Some(details));
    });
}

impl Data for Base {
    fn dummy() -> Self {
        Self::new(0)
    }

    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
        // The host passes only local memory, so only the address is a parameter.
        if let Node::Parameter(_) = node {
            return Node::Record(None, vec![("data", self.data.materialize(node, recorder))]);
        }
        let Self { data, is_translated, owner } = self;
        recorder.materialize_fields(
            None,
            node,
            &[("data", data), ("is_translated", is_translated), ("owner", owner)],
        )
    }
}

impl Parameter for Base {
    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        words.push(self.data.raw);
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        Self { data: Address { raw: words.next(), run: Program::current().run }, ..Self::dummy() }
    }
}
