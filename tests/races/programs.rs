//! Races between the programs of one launch.

use iris::prelude::*;

use crate::trial::check;

#[iris_kernel]
fn shift(src: View<u32>, dst: View<u32>) {
    let at = program_id() * 4;
    let values = load(src.tile::<4>(at + 1)); // @neighbour
    store(dst.tile::<4>(at), values); // @own
}

#[test]
fn a_program_reads_its_neighbours_tile_in_place() {
    let expected = [
        "element 4 of",
        "written by rank 0, program 1, at <own>\n    in `shift` through `src` or `dst`",
        "read by rank 0, program 0, at <neighbour>",
        "programs run in any order",
    ];
    check(1, &expected, |t| {
        let (src, other) = (t.arange::<u32>(16)?, t.empty::<u32>(16)?);
        shift::launch(&**t, 4, &src, if t.is_mended { &other } else { &src })
    });
}

#[iris_kernel]
fn fill_blocks(out: Matrix<u8>, step: usize) {
    let (x, y, _) = program_ids();
    store(out.tile::<2, 4>(y * 2, x * step), 1);
}

#[test]
fn blocks_of_a_matrix_overlap_by_a_column() {
    check(1, &["element (0, 3) of rank 0's empty::<u8>([4, 8])", "program (0, 0)", "program (1, 0)"], |t| {
        let out = t.empty::<u8>([4, 8])?;
        fill_blocks::launch(&**t, [2, 2], &out, if t.is_mended { 4 } else { 3 })?;
        out.to_vec().map(drop)
    });
}

#[iris_kernel]
fn histogram(values: View<u32>, bins: View<u32>, is_atomic: bool) {
    let values = load(values.tile::<4>(program_id() * 4));
    if is_atomic {
        atomic(bins.indexed(values)).ordering(Relaxed).scope(Scope::Device).fetch_add(1);
    } else {
        scatter(bins, values, gather(bins, values) + 1);
    }
}

#[test]
fn scatters_meet_in_one_element() {
    check(1, &["element 5 of", "written by rank 0, program 0", "read by rank 0, program 1"], |t| {
        let (values, bins) = (t.from_slice(&[0, 5, 2, 7, 1, 3, 5, 4])?, t.zeros::<u32>(8)?);
        histogram::launch(&**t, 2, &values, &bins, t.is_mended)
    });
}

#[iris_kernel]
fn count_programs(count: View<u32>, #[comptime] scope: Scope) {
    atomic(count.at(0)).scope(scope).fetch_add(1); // @count
}

#[test]
fn a_counter_has_program_scope() {
    check(
        1,
        &["`Scope::Program` does not reach between programs. Give both operations `Scope::Device`"],
        |t| {
            let scope = if t.is_mended { Scope::Device } else { Scope::Program };
            count_programs::launch(&**t, 2, &t.zeros::<u32>(1)?, scope)
        },
    );
}

#[test]
fn a_counter_is_never_cleared() {
    check(
        1,
        &["nothing has written element 0", "updated atomically by rank 0, program 0, at <count>"],
        |t| {
            let count = if t.is_mended { t.zeros::<u32>(1)? } else { t.empty(1)? };
            count_programs::launch(&**t, 2, &count, Scope::Device)
        },
    );
}

/// Every program reads `shared`, and the last to count itself overwrites it. The bug is a read after the count.
#[iris_kernel]
fn last_one_overwrites(shared: View<u32>, out: View<u32>, count: View<u32>, straggler: usize) {
    out[program_id()] = shared[0];
    let earlier = atomic(count.at(0)).scope(Scope::Device).fetch_add(1);
    if program_id() == straggler {
        out[program_id()] = shared[0]; // @straggler
    }
    if earlier as usize + 1 == program_count() {
        shared[0] = sum(load(out.tile::<128>(0).mask(iota::<usize, 128>().ne(straggler))));
    }
}

#[test]
fn one_reader_of_many_is_not_waited_for() {
    check(1, &["written by rank 0, program 99", "read by rank 0, program 37, at <straggler>"], |t| {
        let (shared, out, count) = (t.ones::<u32>(1)?, t.empty::<u32>(100)?, t.zeros::<u32>(1)?);
        last_one_overwrites::launch(&**t, 100, &shared, &out, &count, if t.is_mended { 100 } else { 37 })
    });
}

#[iris_kernel]
fn sum_first(data: View<f32>, lanes: usize) {
    data[0] = sum(load(data.tile::<8>(0).mask(iota::<usize, 8>().lt(lanes)))); // @padding
}

#[test]
fn a_tile_takes_in_padding_that_nobody_wrote() {
    check(1, &["nothing has written element 5", "read by rank 0, program 0, at <padding>"], |t| {
        let data = t.empty::<f32>(8)?;
        data.slice(..5)?.copy_from_slice(&[1.0; 5])?;
        sum_first::launch(&**t, 1, &data, if t.is_mended { 5 } else { 8 })
    });
}

#[test]
fn foreign_memory_is_checked_too() {
    check(1, &["element 0 of rank 0's foreign::<f32>([8])", "program 0", "program 1"], |t| {
        let mut memory = [1.0_f32; 8];
        // SAFETY: the host reaches the reference device's memory, and the array outlives the wait below.
        let data = unsafe { t.foreign(memory.as_mut_ptr(), 8) };
        sum_first::launch(&**t, if t.is_mended { 1 } else { 2 }, &data, 8)?;
        t.synchronize()
    });
}
