//! Lowers the [`SpinStep`]s of a hand-written spin loop. They count its iterations and sum the values that each one
//! reads, so that a check can tell when the loop has stalled.

use std::mem::offset_of;

use super::{Emitter, Program, Ty, Val};
use crate::host::Stall;
use crate::ir::{FaultId, Scalar, SpinStep};

/// The clock and the abort word cost far more than an iteration, so they are read only this rarely.
const ITERATIONS_PER_CHECK: u64 = 256;

/// The addresses of one loop's variables.
#[derive(Clone, Copy)]
pub struct Spin<'c> {
    iterations: Val<'c>,
    digest: Val<'c>,
    /// A [`Stall`].
    pub stall: Val<'c>,
    /// On a GPU, the host's clock early in the stall.
    pub host_start: Val<'c>,
}

impl<'c> Spin<'c> {
    /// `allocate` returns the address of a new variable.
    pub fn new(e: &Emitter<'c>, allocate: impl Fn(Ty<'c>) -> Val<'c>) -> Self {
        let stall = e.context.i64_type().array_type((size_of::<Stall>() / size_of::<u64>()) as u32);
        let [iterations, digest, host_start] = [(); 3].map(|()| allocate(e.int(64)));
        Self { iterations, digest, stall: allocate(stall.into()), host_start }
    }

    /// The addresses of the [`Stall`]'s `since`, `digest` and `misses`.
    pub fn stall_fields(self, e: &Emitter<'c>) -> [Val<'c>; 3] {
        let offsets = [offset_of!(Stall, since), offset_of!(Stall, digest), offset_of!(Stall, misses)];
        offsets.map(|offset| e.field(self.stall, offset))
    }

    /// Lowers one step. `check` takes the digest of an iteration, and ends the program if the loop must give up.
    pub fn step(self, cx: &Program<'_, 'c>, step: SpinStep, check: impl FnOnce(Val<'c>, FaultId)) {
        let e = cx.e;
        let (get, set) = (|at| e.load_scalar(Scalar::U64, at), |at, value| _ = e.store(at, value, 8));
        match step {
            SpinStep::Enter => {
                let fields = [[self.iterations, self.digest, self.host_start], self.stall_fields(e)];
                fields.into_iter().flatten().for_each(|field| set(field, e.u64(0)));
            }
            SpinStep::Progress => set(e.field(self.stall, offset_of!(Stall, since)), e.u64(0)),
            SpinStep::Read(value) => set(self.digest, e.add(get(self.digest), cx.scalar(value))),
            SpinStep::Repeat(timeout) => {
                let (count, digest) = (e.add(get(self.iterations), 1), get(self.digest));
                set(self.iterations, count);
                set(self.digest, e.u64(0));
                e.if_then(e.unlikely(e.eq(e.urem(count, ITERATIONS_PER_CHECK), 0)), || {
                    check(digest, timeout)
                });
            }
        }
    }
}
