//! Signals, waits and the barrier inside kernels.

use iris::prelude::*;

use crate::trial::check;

#[iris_kernel]
fn receive(inbox: Symmetric<u32>, out: View<u32>, signals: Signals, waits_first: bool) {
    if rank().index() == 0 {
        put_signal(out.tile::<8>(0), inbox.tile::<8>(0), signals.at(0), next_rank()); // @send
    } else {
        if waits_first {
            wait(signals.at(0), 1);
        }
        copy(inbox.tile::<8>(0), out.tile::<8>(0)); // @receive
    }
}

#[test]
fn a_program_reads_before_its_wait() {
    let expected = "data race on element 0 of rank 1's zeros::<u32>(8), made at <made>
  written by rank 0, program 0, at <send>
    in `receive` through `inbox`, launched at <launch>
  read by rank 1, program 0, at <receive>
    in `receive` through `inbox`, launched at <launch>
Nothing orders the two. To order them, signal after one and wait for that signal before the other";
    check(2, &[expected], |t| {
        let inbox = t.zeros::<u32>(8)?; // @made
        let (out, signals) = (t.ones::<u32>(8)?, t.signals(1)?);
        t.stagger();
        receive::launch(&**t, 1, &inbox, &out, &signals, t.is_mended) // @launch
    });
}

#[iris_kernel]
fn signal_and_send(inbox: Symmetric<u32>, signals: Signals, sends_first: bool) {
    if rank().index() == 0 {
        if !sends_first {
            signal_add(signals.at(0), 1, next_rank());
        }
        inbox.on(next_rank())[0] = 1; // @late write
        signal_add(signals.at(0), 1, next_rank());
    } else {
        wait(signals.at(0), 1);
        assert!(inbox[0] == 1 || !sends_first);
    }
}

#[test]
fn a_signal_does_not_cover_what_is_written_after_it() {
    check(2, &["written by rank 0, program 0, at <late write>"], |t| {
        let (inbox, signals) = (t.zeros::<u32>(1)?, t.signals(1)?);
        t.stagger();
        signal_and_send::launch(&**t, 1, &inbox, &signals, t.is_mended)
    });
}

#[iris_kernel]
fn send_tiles(inbox: Symmetric<u32>, signals: Signals) {
    store(inbox.on(Rank::new(0)).tile::<4>(program_id() * 4), 1);
    signal_add(signals.at(0), 1, Rank::new(0));
}

#[iris_kernel]
fn sum_tiles(inbox: View<u32>, signals: Signals, count: u64) {
    wait(signals.at(0), count);
    inbox[0] = sum(load(inbox.tile::<32>(0)));
}

/// When the receiver is late, every signal has come before its wait.
#[test]
fn a_wait_for_too_few_signals_is_not_saved_by_luck() {
    check(2, &["element 20 of rank 0's", "written by rank 1, program 5", "read by rank 0, program 0"], |t| {
        let (inbox, signals) = (t.zeros::<u32>(24)?, t.signals(1)?);
        t.stagger();
        match t.is(0) {
            true => sum_tiles::launch(&**t, 1, &inbox, &signals, if t.is_mended { 6 } else { 5 }),
            false => send_tiles::launch(&**t, 6, &inbox, &signals),
        }
    });
}

#[iris_kernel]
fn pass_tiles(inbox: Symmetric<u32>, signals: Signals, has_own_slot: bool) {
    let (signal, at) = (signals.at(if has_own_slot { program_id() } else { 0 }), program_id() * 4);
    if rank().index() == 0 {
        store(inbox.on(next_rank()).tile::<4>(at), 1);
        signal_add(signal, 1, next_rank()); // @any tile
    } else {
        wait(signal, 1); // @some tile
        inbox[at] = sum(load(inbox.tile::<4>(at)));
    }
}

/// On `reference` programs run in order, so each happens to get the signal that it needs. On a GPU they do not.
#[test]
fn programs_that_wait_for_their_own_tiles_share_a_slot() {
    let remedy = "Only the wait at <some tile> orders the two, and it can take the signal that rank 0, program 1, adds \
                  at <any tile> in place of the one that it needs";
    check(
        2,
        &["element 0 of rank 1's", "written by rank 0, program 0", "read by rank 1, program 0", remedy],
        |t| {
            let (inbox, signals) = (t.zeros::<u32>(12)?, t.signals(3)?);
            t.stagger();
            pass_tiles::launch(&**t, 3, &inbox, &signals, t.is_mended)
        },
    );
}

#[iris_kernel]
fn await_tiles(signals: Signals, count: u64, goes_on: bool, inbox: View<u32>) {
    wait(signals.at(0), count); // @first wait
    if goes_on {
        wait(signals.at(1), 1);
        inbox[0] += 1;
    }
}

#[iris_kernel]
fn nudge(signals: Signals) {
    signal_add(signals.at(1), 1, Rank::new(0));
}

/// On `reference` programs run in order, so a wait for one signal happens to get that of the tile which is read next.
fn check_use_of_the_first_tile(in_the_kernel: bool) {
    check(2, &["element 0 of rank 0's", "Only the wait at <first wait> orders the two"], |t| {
        let (inbox, signals) = (t.zeros::<u32>(8)?, t.signals(2)?);
        t.stagger();
        if t.is(1) {
            nudge::launch(&**t, 1, &signals)?;
            return send_tiles::launch(&**t, 2, &inbox, &signals);
        }
        await_tiles::launch(&**t, 1, &signals, 1 + u64::from(t.is_mended), in_the_kernel, &inbox)?;
        t.synchronize()?;
        inbox.slice(0..4)?.to_vec().map(drop)
    });
}

#[test]
fn data_from_a_shared_slot_is_used_after_another_wait() {
    check_use_of_the_first_tile(true);
}

#[test]
fn data_from_a_shared_slot_is_used_after_the_launch() {
    check_use_of_the_first_tile(false);
}

#[iris_kernel]
fn exchange_halos(halos: SymmetricMatrix<u32>, total: View<u32>, signals: Signals, has_two_slots: bool) {
    let (from_left, from_right) = (signals.at(0), signals.at(if has_two_slots { 1 } else { 0 }));
    for step in 0..halos.rows() {
        halos.on(next_rank())[(step, 0)] = 1;
        signal_add(from_left, 1, next_rank());
        halos.on(previous_rank())[(step, 1)] = 1;
        signal_add(from_right, 1, previous_rank());
        if has_two_slots {
            wait(from_left, 1);
            wait(from_right, 1);
        } else {
            wait(from_left, 2);
        }
        total[0] += halos[(step, 0)] + halos[(step, 1)]; // @halos
    }
}

#[test]
fn a_neighbour_that_is_a_step_ahead_can_be_counted_twice() {
    check(3, &["data race on element (", "at <halos>"], |t| {
        let (halos, total, signals) = (t.zeros::<u32>([3, 2])?, t.zeros::<u32>(1)?, t.signals(2)?);
        t.stagger();
        exchange_halos::launch(&**t, 1, &halos, &total, &signals, t.is_mended)
    });
}

#[iris_kernel]
fn stream_through_one_slot(inbox: Symmetric<u32>, total: View<u32>, signals: Signals, acknowledges: bool) {
    let (full, free) = (signals.at(0), signals.at(1));
    for round in 0..3 {
        if rank().index() == 0 {
            if acknowledges && round > 0 {
                wait(free, 1);
            }
            store(inbox.on(next_rank()).tile::<4>(0), round); // @overwrite
            signal_add(full, 1, next_rank());
        } else {
            wait(full, 1);
            total[0] += sum(load(inbox.tile::<4>(0))); // @consume
            signal_add(free, 1, previous_rank());
        }
    }
}

#[test]
fn a_sender_reuses_a_buffer_that_its_peer_still_reads() {
    check(
        2,
        &["written by rank 0, program 0, at <overwrite>", "read by rank 1, program 0, at <consume>"],
        |t| {
            let (inbox, total, signals) = (t.zeros::<u32>(4)?, t.zeros::<u32>(1)?, t.signals(2)?);
            t.stagger();
            stream_through_one_slot::launch(&**t, 1, &inbox, &total, &signals, t.is_mended)
        },
    );
}

#[iris_kernel]
fn relay(data: Symmetric<u32>, signals: Signals, middle_waits: bool) {
    let own = rank().index();
    if own == 0 {
        data[0] = 1;
    } else if own == 2 || middle_waits {
        wait(signals.at(0), 1);
    }
    if own == 2 {
        data[0] = data.on(Rank::new(0))[0];
    } else {
        signal_add(signals.at(0), 1, next_rank());
    }
}

#[test]
fn order_passes_through_a_third_rank_only_if_it_waits() {
    check(3, &["written by rank 0", "read by rank 2"], |t| {
        let (data, signals) = (t.zeros::<u32>(1)?, t.signals(1)?);
        t.stagger();
        relay::launch(&**t, 1, &data, &signals, t.is_mended)
    });
}

#[iris_kernel]
fn exchange_in_rounds(cells: Symmetric<u32>, out: View<u32>, barrier: Barrier, waits_twice: bool) {
    for round in 0..2 {
        cells[program_id()] = round; // @next round
        barrier.wait();
        out[program_id()] = cells.on(next_rank())[program_id()]; // @this round
        if waits_twice {
            barrier.wait();
        }
    }
}

#[test]
fn a_loop_needs_a_barrier_after_its_reads_too() {
    check(2, &["at <next round>", "at <this round>"], |t| {
        let (cells, out, barrier) = (t.empty::<u32>(2)?, t.empty::<u32>(2)?, t.kernel_barrier()?);
        t.stagger();
        exchange_in_rounds::launch(&**t, Grid::cooperative(2), &cells, &out, &barrier, t.is_mended)
    });
}
