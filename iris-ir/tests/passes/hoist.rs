use iris_ir::ir::Scalar::{Bool, F32, Ptr};
use iris_ir::ir::{Op, Value};
use iris_ir::passes::{Model, Pass};

use crate::sketch::{Sketch, after, check_outlines, sketch};

#[test]
fn a_loop_checks_its_peer_once_and_only_if_it_runs() {
    let kernel = sketch(|k| {
        let peer = k.param("peer", iris_ir::ir::Scalar::U64);
        k.each_round(|k, round| (0..2).for_each(|_| k.put(round, peer)));
    });
    insta::assert_snapshot!(after(Pass::Dce, &kernel));
}

fn store_remotely(k: &mut Sketch, address: Value, rank: Value) {
    let remote = k.translate(address, rank);
    k.keep(remote, k.n);
}

#[test]
fn one_translation_for_each_peer() {
    check_outlines(
        Model::Loops,
        &[
            (
                "slices of one view",
                |k| {
                    for index in [1, 2].map(|index| k.number(index)) {
                        let address = k.a;
                        let slice = k.value(Op::Offset { address, element: F32, index }, Ptr);
                        store_remotely(k, slice, k.n);
                    }
                },
                "check translate store store",
            ),
            (
                "two branches",
                |k| (0..2).for_each(|_| k.when_flagged(|k| store_remotely(k, k.a, k.n))),
                "translate if(check store; ) if(check store; )",
            ),
            (
                "nested loops",
                |k| k.each_round(|k, _| k.each_round(|k, _| store_remotely(k, k.a, k.n))),
                "translate check loop(loop(store))",
            ),
            (
                "a peer for each outer round",
                |k| k.each_round(|k, peer| k.each_round(|k, _| store_remotely(k, k.a, peer))),
                "loop(translate check loop(store))",
            ),
        ],
    );
}

#[test]
fn a_check_stays_where_moving_it_would_show() {
    check_outlines(
        Model::Loops,
        &[
            (
                "after a store",
                |k| {
                    k.each_round(|k, round| {
                        k.keep(k.a, round);
                        k.check(k.flag);
                    })
                },
                "loop(store check)",
            ),
            (
                "after a check that varies",
                |k| {
                    k.each_round(|k, round| {
                        let failed = k.cast(round, Bool);
                        k.check(failed);
                        k.check(k.flag);
                    })
                },
                "loop(check check)",
            ),
            (
                "in a branch",
                |k| {
                    k.each_round(|k, _| {
                        k.when_flagged(|k| {
                            let n = k.n;
                            let failed = k.cast(n, Bool);
                            k.check(failed);
                        })
                    })
                },
                "loop(if(check; ))",
            ),
            (
                "after an exit that depends on memory",
                |k| {
                    k.each_round(|k, _| {
                        let word = k.load_word(k.a);
                        let is_set = k.cast(word, Bool);
                        k.branch(is_set, |k, holds| {
                            if holds {
                                k.effect(Op::Return);
                            }
                            Vec::new()
                        });
                        k.check(k.flag);
                    })
                },
                "loop(load check)",
            ),
        ],
    );
}
