//! Host copies, whole-buffer transfers and barriers.

use iris::prelude::*;
use iris::{DeviceError, Error};

use crate::trial::{assert_mentions, check, settings};

#[test]
fn a_host_fill_races_with_a_peers_put() {
    let expected = [
        "data race on element 4 of rank 1's empty::<f32>(8), made at <inbox>\n  written by rank 0, program 0, at ",
        "\n    in `put` through `dst`, launched at <early put>\n  written by rank 1's host at <fill>\n\
         Nothing orders the two. To order them, put `ctx.barrier()` between them on every rank",
    ];
    check(2, &expected, |t| {
        let src = t.ones::<f32>(4)?;
        let inbox = t.empty::<f32>(8)?; // @inbox
        t.stagger();
        inbox.copy_from_slice(&[0.0; 8])?; // @fill
        if t.is_mended {
            t.barrier()?;
        }
        if t.is(0) {
            t.put(&src, &inbox.slice(4..)?, t.next_rank())?; // @early put
        }
        Ok(())
    });
}

#[test]
fn a_host_reads_before_the_barrier() {
    check(
        2,
        &["element (1, 0) of rank 0's zeros::<i16>([2, 3])", "read by rank 0's host at <to_vec>"],
        |t| {
            let (src, rows) = (t.ones::<i16>(3)?, t.zeros::<i16>([2, 3])?);
            t.stagger();
            t.put(&src, &rows.row(t.rank().index())?, Rank::new(0))?;
            if t.is_mended {
                t.barrier()?;
            }
            rows.to_vec().map(drop) // @to_vec
        },
    );
}

#[test]
fn a_gather_of_host_values_does_not_wait_for_a_put() {
    check(2, &["written by rank 1, program 0", "read by rank 0's host"], |t| {
        let (src, inbox) = (t.ones::<u8>(3)?, t.zeros::<u8>(3)?);
        t.stagger();
        if t.is(1) {
            t.put(&src, &inbox, Rank::new(0))?;
        }
        if t.is_mended {
            t.synchronize()?;
        }
        t.all_gather(())?;
        inbox.to_vec().map(drop)
    });
}

#[test]
fn two_ranks_put_to_one_place() {
    let expected = [
        "element 5 of rank 0's zeros::<u64>(12)",
        "written by rank 1, program 0",
        "launched at <both put>\n  written by rank 2, program 0",
        "give each writer its own elements",
    ];
    check(3, &expected, |t| {
        let (src, inbox) = (t.ones::<u64>(6)?, t.zeros::<u64>(12)?);
        t.stagger();
        if let Some(sender) = t.rank().index().checked_sub(1) {
            let start = sender * if t.is_mended { 6 } else { 5 };
            t.put(&src, &inbox.slice(start..)?, Rank::new(0))?; // @both put
        }
        Ok(())
    });
}

#[test]
fn a_host_refills_a_buffer_that_a_peer_still_reads() {
    check(2, &["written by rank 0's host at <refill>\n  read by rank 1", "in `get` through `src`"], |t| {
        let (outbox, copy) = (t.ones::<u32>(5)?, t.empty::<u32>(5)?);
        t.stagger();
        t.get(&outbox, &copy, Rank::new(0))?;
        if t.is_mended {
            t.barrier()?;
        }
        outbox.copy_from_slice(&[2; 5]) // @refill
    });
}

#[test]
fn a_host_reads_what_nobody_wrote() {
    let expected =
        ["nothing has written element 3 of rank 0's empty::<f32>(4)", "by rank 0's host at <unwritten>"];
    check(1, &expected, |t| {
        let (src, out) = (t.ones::<f32>(if t.is_mended { 4 } else { 3 })?, t.empty::<f32>(4)?);
        t.put(&src, &out, t.rank())?;
        out.to_vec().map(drop) // @unwritten
    });
}

#[test]
fn a_new_buffer_does_not_inherit_the_writes_to_its_memory() {
    check(
        2,
        &["nothing has written element 0 of rank 1's empty::<u8>(100)", "read by rank 0, program 0"],
        |t| {
            let (out, old) = (t.empty::<u8>(100)?, t.zeros::<u8>(100)?);
            t.put(&old.slice(..1)?, &old.slice(1..)?, t.next_rank())?;
            let offset = old.heap_offset();
            drop(old);
            let new = if t.is_mended { t.zeros::<u8>(100)? } else { t.empty(100)? };
            assert_eq!(new.heap_offset(), offset);
            if t.is(0) { t.get(&new, &out, t.next_rank()) } else { Ok(()) }
        },
    );
}

#[test]
fn a_buffer_may_be_written_through_its_pointer() {
    check(1, &["nothing has written element 0"], |t| {
        let out = t.empty::<u32>(1)?;
        if t.is_mended {
            // SAFETY: the host reaches the reference device's memory, and nothing else uses this element.
            unsafe { out.as_ptr().write(7) };
        }
        out.to_vec().map(|values| assert_eq!(values, [7]))
    });
}

#[test]
fn a_race_fails_the_run_though_no_call_waits_for_it() {
    let outcome = iris::run_ranks_with(settings(), 1, |ctx| {
        let (unwritten, out) = (ctx.empty::<u8>(1)?, ctx.empty::<u8>(1)?);
        ctx.put(&unwritten, &out, ctx.rank())
    });
    assert!(matches!(outcome, Err(Error::Device(DeviceError::Race(_)))), "{outcome:?}");
}

#[iris_kernel]
fn write_when_told(inbox: Symmetric<u8>, flag: Symmetric<u32>) {
    // Rank 0 goes on to fail only once rank 1's kernel runs, which the failure would otherwise cancel.
    let flag = flag.on(Rank::new(0)).at(0);
    if rank().index() == 0 {
        watch(flag, Comparison::Eq, 1);
        atomic(flag).ordering(Relaxed).store(2);
    } else {
        atomic(flag).ordering(Relaxed).store(1);
        watch(flag, Comparison::Eq, 2);
        inbox.on(Rank::new(0))[0] = 1;
    }
}

#[test]
fn a_race_is_reported_rather_than_the_wrong_value_that_it_caused() {
    let outcome = iris::run_ranks_with(settings(), 2, |ctx| {
        let (inbox, flag) = (ctx.zeros::<u8>(1)?, ctx.zeros::<u32>(1)?);
        if ctx.rank().index() == 1 {
            write_when_told::launch(&ctx.new_stream()?, 1, &inbox, &flag)?;
            return ctx.all_gather(()).and_then(|_| ctx.barrier());
        }
        ctx.all_gather(())?;
        let found = inbox.to_vec()?;
        write_when_told::launch(ctx, 1, &inbox, &flag)?;
        Err(Error::other(format!("found {found:?}")))
    });
    assert_mentions(
        &outcome.unwrap_err().to_string(),
        &["data race on element 0 of rank 0's zeros::<u8>(1)"],
    );
}
