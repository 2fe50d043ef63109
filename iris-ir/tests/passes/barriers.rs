use iris_ir::ir::Ordering::{Acquire, Relaxed, Release};
use iris_ir::ir::Scalar::{Bool, U64};
use iris_ir::ir::{Access, AtomicOp, Cause, Comparison, Constant, Op, Ordering, Scalar, Scope, Value};
use iris_ir::passes::Model;

use crate::sketch::{LINE, Sketch, check_outlines};

fn write(k: &mut Sketch, base: Value) {
    let (access, zero) = (k.tile(base, LINE), k.constant(Constant::new(Scalar::F32, 0)));
    k.store(access, zero);
}

/// Loads a tile for the sake of a report, which touches no memory.
fn read(k: &mut Sketch, base: Value) {
    let tile = k.load_line(base);
    let failed = k.cast(tile, Bool);
    k.report(failed);
}

fn signal(k: &mut Sketch, ordering: Ordering) {
    let (access, op) = (Access { element: U64, base: k.b, lanes: None }, AtomicOp::Add(k.n));
    k.value(Op::Atomic { access, op, ordering, scope: Scope::System }, U64);
}

fn wait(k: &mut Sketch) {
    let (address, value, timeout) = (k.b, k.n, k.fault_site(Cause::Timeout));
    k.value(Op::Wait { address, until: Comparison::Ge, value, scope: Scope::System, timeout }, U64);
}

/// Runs `first` and `second` in different groups.
fn apart(k: &mut Sketch, first: impl FnOnce(&mut Sketch), second: impl FnOnce(&mut Sketch)) {
    first(k);
    k.value(Op::Clock, U64);
    second(k);
}

#[test]
fn on_a_straight_path() {
    check_outlines(
        Model::Threads,
        &[
            (
                "two reads",
                |k| apart(k, |k| read(k, k.a), |k| read(k, k.b)),
                "[load report] clock [load report]",
            ),
            (
                "a write after a read",
                |k| apart(k, |k| read(k, k.a), |k| write(k, k.b)),
                "[load report] clock | [store]",
            ),
            (
                "a read after a write",
                |k| apart(k, |k| write(k, k.a), |k| read(k, k.b)),
                "[store] clock | [load report]",
            ),
            (
                "the same lanes",
                |k| apart(k, |k| write(k, k.a), |k| read(k, k.a)),
                "[store] clock [load report]",
            ),
            ("scalars", |k| apart(k, |k| k.keep(k.a, k.n), |k| signal(k, Relaxed)), "store clock atomic"),
            (
                "a tile after a scalar",
                |k| apart(k, |k| k.keep(k.a, k.n), |k| read(k, k.a)),
                "store clock | [load report]",
            ),
        ],
    );
}

#[test]
fn an_ordering_brings_its_own_barrier() {
    check_outlines(
        Model::Threads,
        &[
            ("a release", |k| apart(k, |k| write(k, k.a), |k| signal(k, Release)), "[store] clock atomic"),
            (
                "no ordering",
                |k| apart(k, |k| write(k, k.a), |k| signal(k, Relaxed)),
                "[store] clock | atomic",
            ),
            (
                "an acquire",
                |k| apart(k, |k| signal(k, Acquire), |k| read(k, k.a)),
                "atomic clock [load report]",
            ),
            (
                "after a release",
                |k| apart(k, |k| signal(k, Release), |k| read(k, k.a)),
                "atomic clock | [load report]",
            ),
            ("after a wait", |k| apart(k, wait, |k| write(k, k.a)), "wait clock [store]"),
            ("before a wait", |k| apart(k, |k| write(k, k.a), wait), "[store] clock | wait"),
        ],
    );
}

#[test]
fn around_control_flow() {
    check_outlines(
        Model::Threads,
        &[
            (
                "only the arm that needs it",
                |k| apart(k, |k| write(k, k.a), |k| k.when_flagged(|k| read(k, k.b))),
                "[store] clock if(| [load report]; )",
            ),
            (
                "after a branch",
                |k| apart(k, |k| k.when_flagged(|k| write(k, k.a)), |k| read(k, k.b)),
                "if([store]; ) clock | [load report]",
            ),
            (
                "once for a loop of reads",
                |k| apart(k, |k| write(k, k.a), |k| k.each_round(|k, _| read(k, k.b))),
                "[store] clock | loop([load report])",
            ),
            (
                "past a loop",
                |k| {
                    write(k, k.a);
                    k.each_round(|_, _| {});
                    read(k, k.b);
                },
                "[store] loop() | [load report]",
            ),
            (
                "between rounds whose tiles may overlap",
                |k| {
                    k.each_round(|k, round| {
                        let base = k.part(k.a, round).base;
                        write(k, base);
                    })
                },
                "loop(| [store])",
            ),
            (
                "rounds that begin with a wait",
                |k| {
                    k.each_round(|k, _| {
                        wait(k);
                        write(k, k.a);
                        signal(k, Release);
                    })
                },
                "loop(wait [store] atomic)",
            ),
        ],
    );
}
