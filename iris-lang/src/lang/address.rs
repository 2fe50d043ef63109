//! The address of a view, together with the rank whose memory is there.

use iris_ir::ir::{Cause, Op, Scalar};
use iris_macros::{iris_fn, primitive};

use super::check::check;
use super::memory::Address;
use super::world::reach;
use super::{Element, Rank};
use crate::kernel::{Parameter, WordReader, WordWriter};
use crate::stage::{Data, Node, Recorder, staged};

/// Where a view, a matrix or a place starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Base {
    pub data: Address,
    /// Whether it came from [`Base::on`], and if so the rank. Only atomic updates read these two, so other code does
    /// not compute them.
    is_translated: bool,
    owner: usize,
}

impl Base {
    #[inline]
    pub fn new(address: u64) -> Self {
        Self { data: Address::new(address), is_translated: false, owner: 0 }
    }
}

#[iris_fn]
impl Base {
    /// `index` elements further on.
    #[track_caller]
    pub fn offset<T: Element>(self, index: usize) -> Self {
        Self { data: self.data.offset::<T>(index), ..self }
    }

    /// The same place on `peer`. A rank that is not on this host faults.
    #[track_caller]
    pub fn on(self, peer: Rank) -> Self {
        let owner = peer.index();
        // The host knows the world's size, and so can tell the two reasons apart.
        check(owner >= reach(owner), owner, 0_usize, Cause::RankOutOfRange);
        Self { data: self.data.translate(owner), is_translated: true, owner }
    }

    /// Faults, naming `operation`, if the memory is behind a link that could lose an atomic update.
    #[track_caller]
    pub fn require_atomics(self, operation: &'static str) {
        check_link(self.is_translated, self.owner, operation);
    }
}

/// The reference device has nothing to check: a host's memory takes every atomic operation.
#[primitive]
#[track_caller]
fn check_link(is_translated: bool, owner: usize, operation: &'static str) {
    staged!(|recorder, is_translated, owner| if !recorder.is(is_translated.data, 0) {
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

    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
        Node::Record(vec![
            ("data", self.data.settle(node.field("data"), recorder)),
            ("is_translated", self.is_translated.settle(node.field("is_translated"), recorder)),
            ("owner", self.owner.settle(node.field("owner"), recorder)),
        ])
    }
}

/// The host passes only local memory, so only the address takes a word.
impl Parameter for Base {
    fn declare(&self, name: &str, recorder: &mut Recorder) -> Node {
        Node::Record(vec![("data", self.data.declare(name, recorder))])
    }

    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        self.data.write(words);
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        Self { data: Address::read(words), is_translated: false, owner: 0 }
    }
}
