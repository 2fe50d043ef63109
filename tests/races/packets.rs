//! Packets, which order nothing but their own data, and waits for many flags at once.

use std::time::Duration;

use iris::lang::markers::LoadOrdering;
use iris::prelude::*;

use crate::trial::check;

/// Rank 0 writes a value to rank 1, and then announces it with a packet or with a flag.
#[iris_kernel]
fn announce(data: Symmetric<u32>, word: Symmetric<u64>, has_flag: bool) {
    if rank().index() == 0 {
        data.on(next_rank())[0] = 7; // @beside
        fence(Release, Scope::System);
        store_packets(word.on(next_rank()).tile::<1>(0), 0, 1); // @announce
        atomic(word.on(next_rank()).at(1)).ordering(Relaxed).store(1);
    } else {
        watch_packets(word.tile::<1>(0), 1); // @hear
        if has_flag {
            watch(word.at(1), Comparison::Eq, 1);
        }
        fence(Acquire, Scope::System);
        assert!(data[0] == 7); // @trust
    }
}

#[test]
fn data_is_published_only_by_a_packet() {
    let remedy =
        "A packet passes between them, from <announce> to <hear>, but a packet orders only its own data";
    check(2, &["at <beside>", "at <trust>", remedy], |t| {
        let (data, word) = (t.zeros::<u32>(1)?, t.zeros::<u64>(2)?);
        t.stagger();
        announce::launch(&**t, 1, &data, &word, t.is_mended)
    });
}

#[iris_kernel]
fn send(slot: Symmetric<u64>, flag: u32) {
    slot.packets::<f32>(8).on(next_rank()).store(0, Tile::<f32, 8>::splat(1.0), flag); // @packet_sent
}

#[iris_kernel]
fn receive(slot: Symmetric<u64>, flag: u32) {
    slot.packets::<f32>(8).watch::<8>(0, flag); // @packet_read
}

#[iris_kernel]
fn receive_plainly(slot: Symmetric<u64>, out: View<u64>) {
    out[0] = slot[0]; // @peek
}

#[test]
fn a_packet_is_read_by_a_plain_load() {
    check(2, &["written as a packet by rank 0, program 0, at <packet_sent>", "at <peek>"], |t| {
        let (slot, out) = (t.zeros::<u64>(8)?, t.zeros::<u64>(1)?);
        t.stagger();
        match (t.is(0), t.is_mended) {
            (true, _) => send::launch(&**t, 1, &slot, 1),
            (false, true) => receive::launch(&**t, 1, &slot, 1),
            (false, false) => receive_plainly::launch(&**t, 1, &slot, &out),
        }
    });
}

#[iris_kernel]
fn count_up(counter: Symmetric<u32>) {
    atomic(counter.at(0)).ordering(Relaxed).fetch_add(1);
}

#[iris_kernel]
fn read_count(counter: Symmetric<u32>, out: View<u32>) {
    out[0] = atomic(counter.on(next_rank()).at(0)).ordering(Relaxed).load();
}

/// Rank 0 sends rank 1 two tiles through one slot. The reply goes round the ring, through rank 2, and comes too early
/// unless rank 1 sends it after its wait.
#[test]
fn a_slot_is_reused_before_the_reader_has_replied() {
    let expected = [
        "written as a packet by rank 0, program 0, at <packet_sent>",
        "read as a packet by rank 1, program 0, at <packet_read>",
        "The new packet could replace the old one before it is read",
    ];
    check(3, &expected, |t| {
        let (ctx, slot, counter, seen) = (&**t, t.zeros::<u64>(8)?, t.zeros::<u32>(1)?, t.zeros::<u32>(1)?);
        t.stagger();
        if t.is(0) {
            send::launch(ctx, 1, &slot, 1)?;
            receive::launch(ctx, 1, &slot, 1)?;
            // This only makes sure that the wait runs first. A relaxed update tells the checker nothing.
            while seen.to_vec()? == [0] {
                std::thread::sleep(Duration::from_millis(1));
                read_count::launch(ctx, 1, &counter, &seen)?;
            }
            send::launch(ctx, 1, &slot, 2)
        } else if t.is(1) && !t.is_mended {
            send::launch(ctx, 1, &slot, 1)?;
            receive::launch(ctx, 1, &slot, 1)?;
            count_up::launch(ctx, 1, &counter)
        } else {
            receive::launch(ctx, 1, &slot, 1)?;
            send::launch(ctx, 1, &slot, 1)?;
            count_up::launch(ctx, 1, &counter)
        }
    });
}

/// Each rank writes to all, posts to all behind one fence, and reads what all wrote once the first `awaited` have posted.
#[iris_kernel]
fn post_to_all<Order: LoadOrdering + Default>(inbox: Symmetric<u32>, flags: Symmetric<u32>, awaited: usize) {
    for peer in ranks() {
        inbox.on(peer)[rank().index()] = 1; // @to_all
    }
    fence(Release, Scope::System);
    for peer in ranks() {
        atomic(flags.on(peer).at(rank().index())).ordering(Relaxed).store(1); // @post
    }
    watch_all(flags.slice(0..awaited).tile::<4>(0), Until::Reached, 1, comptime!(Order::default())); // @all
    load(inbox.tile::<4>(0)); // @from_all
}

#[test]
fn a_wait_for_many_flags_leaves_one_out() {
    check(3, &["written by rank 2, program 0, at <to_all>", "at <from_all>"], |t| {
        let (inbox, flags) = (t.zeros::<u32>(3)?, t.zeros::<u32>(3)?);
        t.stagger();
        post_to_all::launch::<Acquire>(&**t, 1, &inbox, &flags, if t.is_mended { 3 } else { 2 })
    });
}

#[test]
fn a_wait_for_many_flags_does_not_acquire() {
    check(2, &["at <to_all>", "at <from_all>", "at <post>, and read `Relaxed` at <all>"], |t| {
        let (inbox, flags) = (t.zeros::<u32>(2)?, t.zeros::<u32>(2)?);
        t.stagger();
        match t.is_mended {
            true => post_to_all::launch::<Acquire>(&**t, 1, &inbox, &flags, 2),
            false => post_to_all::launch::<Relaxed>(&**t, 1, &inbox, &flags, 2),
        }
    });
}
