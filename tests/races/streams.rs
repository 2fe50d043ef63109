//! Streams, events and the barrier on a stream.

use iris::prelude::*;

use crate::trial::{Trial, check};

/// Writes a buffer on `first` and reads it on `second`. The corrected version calls `order` between them.
fn hand_over(
    t: &Trial,
    [first, second]: [&Stream; 2],
    order: impl Fn() -> iris::Result<()>,
) -> iris::Result<()> {
    let (src, middle, out) = (t.ones::<u32>(4)?, t.zeros::<u32>(4)?, t.empty::<u32>(4)?);
    first.put(&src, &middle, t.rank())?; // @produce
    t.stagger();
    if t.is_mended {
        order()?;
    }
    second.put(&middle, &out, t.rank()) // @take
}

const UNORDERED: &[&str] =
    &["launched at <produce>", "launched at <take>", "make the other stream wait for it"];

#[test]
fn a_stream_must_wait_for_anothers_event() {
    check(1, UNORDERED, |t| {
        let (first, second) = (t.new_stream()?, t.new_stream()?);
        hand_over(t, [&first, &second], || second.wait(&first.record()?))
    });
}

/// On `reference` the launch has finished by then, but on a GPU it would not have.
#[test]
fn the_default_stream_is_as_asynchronous_as_any() {
    check(1, UNORDERED, |t| {
        hand_over(t, [t.default_stream(), &t.new_stream()?], || t.default_stream().synchronize())
    });
}

#[test]
fn a_host_that_has_seen_an_event_orders_later_launches() {
    check(1, UNORDERED, |t| {
        let first = t.new_stream()?;
        hand_over(t, [&first, t.default_stream()], || {
            let event = first.record()?;
            while !event.is_reached()? {
                std::thread::yield_now();
            }
            Ok(())
        })
    });
}

#[test]
fn an_event_covers_only_what_was_queued_before_it() {
    check(1, &["launched at <after>", "read by rank 0's host", "synchronize the kernel's stream"], |t| {
        let (stream, src, out) = (t.new_stream()?, t.ones::<u32>(4)?, t.zeros::<u32>(4)?);
        let early = stream.record()?;
        stream.put(&src, &out, t.rank())?; // @after
        let late = stream.record()?;
        t.stagger();
        if t.is_mended { late } else { early }.synchronize()?;
        out.to_vec().map(drop)
    });
}

#[iris_kernel]
fn hold(signals: Signals) {
    wait(signals.at(0), 1);
}

#[iris_kernel]
fn free(signals: Signals) {
    signal_add(signals.at(0), 1, rank());
}

/// The held launch runs after the copy, but was queued before it, and nothing that it waits for follows the copy.
#[test]
fn a_launch_follows_only_what_the_host_did_before_queueing_it() {
    check(1, &["written by rank 0's host at <meanwhile>", "read by rank 0, program 0"], |t| {
        let (held, other) = (t.new_stream()?, t.new_stream()?);
        let (src, out, signals) = (t.ones::<u32>(4)?, t.empty::<u32>(4)?, t.signals(2)?);
        hold::launch(&held, 1, &signals)?;
        held.put(&src, &out, t.rank())?;
        if !t.is_mended {
            free::launch(&other, 1, &signals)?;
        }
        src.copy_from_slice(&[2; 4])?; // @meanwhile
        free::launch(&other, 1, &signals)
    });
}

#[test]
fn a_stream_barrier_orders_only_its_own_stream() {
    check(2, &["in `put` through `dst`", "in `get` through `src`"], |t| {
        let (stream, src, inbox, out) =
            (t.new_stream()?, t.ones::<u32>(4)?, t.zeros::<u32>(4)?, t.empty::<u32>(4)?);
        t.stagger();
        stream.put(&src, &inbox, t.next_rank())?;
        if t.is_mended { &stream } else { t.default_stream() }.barrier()?;
        stream.get(&inbox, &out, t.rank())
    });
}
