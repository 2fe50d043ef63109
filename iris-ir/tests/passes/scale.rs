//! Kernels that are too large for a file. A pass whose work grew much faster than its input would not finish them.

use std::fmt::Display;

use iris_ir::ir::{self, Kernel, Op};
use iris_ir::passes::{self, Model, Optimize, Pass};

fn kernel(body: &str) -> Kernel {
    format!("kernel large(%a: ptr, %b: ptr, %n: u64) {{\n{body}\n}}").parse().unwrap()
}

fn lowerable(body: &str) -> Kernel {
    passes::run(&kernel(body), Model::Threads, Optimize::On, &mut |_, _| {}).unwrap()
}

fn count(kernel: &Kernel, is_counted: impl Fn(&Op) -> bool) -> usize {
    ir::instructions(&kernel.body).filter(|inst| is_counted(&inst.op)).count()
}

/// Defines `%remote.{id}` as `address` on the rank `%n`. `id` keeps the names of different calls apart.
fn translate(id: usize, address: &str) -> String {
    format!(
        "%world.{id}: u64 = world_size
        %is_outside.{id}: bool = ge %n, %world.{id}
        stop if %is_outside.{id} with rank_out_of_range(%n, %world.{id})
        %remote.{id}: ptr = translate {address} to rank %n\n"
    )
}

/// Copies the tile at `at` from `%a` to `%b` on the rank `%n`, as the front end would.
fn put(id: usize, at: impl Display) -> String {
    let translation = translate(id, "%b");
    format!(
        "%source_room.{id}: u64 = saturating_sub %n, {at}
        %source_cols.{id}: u64 = min %source_room.{id}, 64
        %source.{id}: ptr = offset %a by {at} f32
        %tile.{id}: f32[64] = load f32[64] at %source.{id}, live %source_cols.{id}
        {translation}
        %target_room.{id}: u64 = saturating_sub %n, {at}
        %target_cols.{id}: u64 = min %target_room.{id}, 64
        %target.{id}: ptr = offset %remote.{id} by {at} f32
        %overruns.{id}: bool = gt %source_cols.{id}, %target_cols.{id}
        report overrun(%source_cols.{id}, %target_cols.{id}) if %overruns.{id}
        %cols.{id}: u64 = min %source_cols.{id}, %target_cols.{id}
        store %tile.{id} to f32[64] at %target.{id}, live %cols.{id}\n"
    )
}

#[test]
fn guards_grow_no_faster_than_accesses() {
    const PUTS: usize = 500;
    let kernel = lowerable(&(0..PUTS).map(|id| put(id, 64 * id)).collect::<String>());
    assert_eq!(count(&kernel, |op| matches!(op, Op::Store { .. })), PUTS);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Translate { .. } | Op::Check { .. })), 2);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Disjoint(_))), PUTS);
}

#[test]
fn a_long_chain_of_slices_is_not_copied_for_each_translation() {
    const SLICES: usize = 500;
    let (mut body, mut address) = (String::new(), "%a".to_string());
    for id in 0..SLICES {
        body += &format!("%slice.{id}: ptr = offset {address} by %n u64\n");
        address = format!("%slice.{id}");
        body += &format!("{}store %n to u64 at %remote.{id}\n", translate(id, &address));
    }
    let folded = passes::run_passes(&kernel(&body), [Pass::Fold], Optimize::On, &mut |_, _| {}).unwrap();
    assert!(count(&folded, |op| matches!(op, Op::Offset { .. })) < 2 * SLICES);
    lowerable(&body);
}

#[test]
fn deep_nests_of_loops_are_not_walked_for_each_path() {
    const DEPTH: usize = 32;
    let mut nest = "%total.0: u64 = add %sum.1, %round.1".to_string();
    for id in 1..=DEPTH {
        let (put, inner) = (put(id, format!("%round.{id}")), id - 1);
        let init = if id == DEPTH { "0".into() } else { format!("%sum.{}", id + 1) };
        nest = format!(
            "%total.{id}: u64 = loop @{id} (%sum.{id}: u64 = {init}, %round.{id}: u64 = 0) {{
                %is_done.{id}: bool = ge %round.{id}, %n
                if %is_done.{id} {{
                    break @{id} %sum.{id}
                }}
                {put}
                {nest}
                %next.{id}: u64 = add %round.{id}, 1
                continue @{id} %total.{inner}, %next.{id}
            }}"
        );
    }
    let kernel = lowerable(&format!("{nest}\nstore %total.{DEPTH} to u64 at %a"));
    assert_eq!(count(&kernel, |op| matches!(op, Op::Loop { params, .. } if params.len() == 2)), DEPTH);
}
