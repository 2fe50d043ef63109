//! The slots in which a tile's owner receives every member's partial sum, and the flags that guard them.
//!
//! In each *round*, every member owns one tile. A round has a *row* of slots in each workspace, with one slot for each
//! member. Rounds use the rows in turn, so the workspace does not grow with the matrices.
//!
//! A flag holds a round's number plus one. One member raises it, with a store, so the links need no atomic updates. Its
//! last reader in a launch clears it, and the agreement that starts the next call comes before the next store. So flags
//! count only within a launch: they never wrap, and a captured launch can replay.

use iris::kernel::record;
use iris::prelude::*;

use crate::collective::Members;

/// A [`MatmulWorkspace`](super::MatmulWorkspace) in a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workspace {
    pub slots: Symmetric<f32>,
    /// The next ticket, and from [`FIRST_FLAG`] on, [`FLAGS_PER_SLOT`] for each slot. All are zero between launches.
    pub words: Symmetric<u64>,
    /// For a shallow product: the posted copies of `a` and `b`, and the number of columns of that `a`.
    pub factors: Symmetric<f32>,
    pub depth: Symmetric<usize>,
}

record!([] Workspace { slots, words, factors, depth });

/// The flags start in another cache line than the ticket, which no peer touches.
pub(super) const FIRST_FLAG: usize = 16;
pub(super) const FLAGS_PER_SLOT: usize = 2;
/// In the owner's workspace: the sender has filled this slot.
const FILLED: usize = 0;
/// In a sender's workspace: the owner has emptied the sender's slot.
const EMPTIED: usize = 1;

/// An owner waits for this many senders in one wait.
const FLAGS_AT_ONCE: usize = 8;

/// The workspace as one launch uses it.
#[derive(Clone, Copy)]
pub(super) struct Inbox {
    pub members: Members,
    pub workspace: Workspace,
    /// The rows of slots.
    pub rows: usize,
    pub rounds: usize,
    /// Owners report the end of this many rounds, from the first on. Every member must wait for each report once.
    pub reported: usize,
}

#[iris_fn]
impl Inbox {
    /// This rank's slot for the partial sum of `sender`, cut to the tile's `extent`.
    pub fn slot<P: Factor, const M: usize, const N: usize>(
        self,
        round: usize,
        sender: usize,
        (rows, cols): (usize, usize),
    ) -> SymmetricMatrix<P> {
        let start = (round % self.rows * self.members.size() + sender) * M * N;
        self.workspace
            .slots
            .reinterpret::<P>()
            .slice(start..start + M * N)
            .matrix(M, N)
            .block(0..rows, 0..cols)
    }

    /// Tells `owner` that this member's slot is filled. On a GPU this waits until the program's stores have arrived.
    pub fn report_filled(self, round: usize, owner: usize) {
        let flags = self.flags(FILLED, round).on(self.members.rank(owner));
        atomic(flags.at(self.members.index())).store(round as u64 + 1);
    }

    /// Waits until all other members have filled their slots.
    pub fn await_filled(self, round: usize) {
        let (flags, own) = (self.flags(FILLED, round), self.members.index());
        for first in (0..flags.len()).step_by(FLAGS_AT_ONCE) {
            let others =
                flags.tile::<FLAGS_AT_ONCE>(first).mask((iota::<usize, FLAGS_AT_ONCE>() + first).ne(own));
            watch_all(others, Until::Holds(Comparison::Ge), round as u64 + 1, Acquire);
            if round + self.rows >= self.rounds {
                store(others, Tile::splat(0));
            }
        }
    }

    /// Lets every member fill its slot again, with one fence for all of them.
    pub fn report_emptied(self, round: usize) {
        if round < self.reported {
            fence(Release, Scope::System);
            for sender in 0..self.members.size() {
                let flags = self.flags(EMPTIED, round).on(self.members.rank(sender));
                atomic(flags.at(self.members.index())).ordering(Relaxed).store(round as u64 + 1);
            }
        }
    }

    /// Waits until `owner` has room for this member's partial sum of `round`.
    pub fn await_room(self, round: usize, owner: usize) {
        if round >= self.rows {
            self.await_emptied(round - self.rows, owner);
        }
    }

    /// Waits for this program's part of the reports that no [`await_room`](Self::await_room) has waited for.
    pub fn await_last_reports(self) {
        let size = self.members.size();
        let first = self.rounds.saturating_sub(self.rows) * size + program_id();
        for report in (first..self.reported * size).step_by(program_count()) {
            self.await_emptied(report / size, report % size);
        }
    }

    fn await_emptied(self, round: usize, owner: usize) {
        let flag = self.flags(EMPTIED, round).at(owner);
        watch(flag, Comparison::Ge, round as u64 + 1);
        if round + self.rows >= self.reported {
            atomic(flag).ordering(Relaxed).store(0);
        }
    }

    /// The flags of one kind in the row of `round`, with one for each member to raise.
    fn flags(self, kind: usize, round: usize) -> Symmetric<u64> {
        let size = self.members.size();
        let start = FIRST_FLAG + (round % self.rows * FLAGS_PER_SLOT + kind) * size;
        self.workspace.words.slice(start..start + size)
    }
}
