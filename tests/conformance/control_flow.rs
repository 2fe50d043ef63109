//! Branches, loops and variables, checked against the same function run on the host.

use iris::Result;
use iris::prelude::*;

/// Defines a test that a function of two numbers has the same result on the device and on the host.
macro_rules! same_as_host {
    ($(fn $name:ident($a:ident, $b:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            #[iris_fn]
            #[allow(unused_variables)]
            fn function($a: i32, $b: i32) -> i32 $body

            #[iris_kernel]
            fn tabulate(out: Matrix<i32>) {
                let (col, row, _) = program_ids();
                out[(row, col)] = function(row as i32 - 2, col as i32 - 2);
            }

            #[iris::test(ranks = [1], devices = all)]
            fn matches(ctx: &Context) -> Result<()> {
                let out = crate::poisoned::<i32>(ctx, [12, 12])?;
                tabulate::launch(ctx, [12, 12], &out)?;
                assert_eq!(out.to_vec()?, Vec::from_iter((0..144).map(|i| function(i / 12 - 2, i % 12 - 2))));
                Ok(())
            }
        }
    )*};
}

same_as_host! {
    fn chains_of_else_if(a, b) {
        let sign = if a < 0 { -1 } else if a == 0 { 0 } else { 1 };
        let (low, high) = if a < b { (a, b) } else { (b, a) };
        sign * 100 + high - low
    }

    fn early_returns(a, b) {
        if a < 0 {
            return -1;
        }
        for i in 0..a {
            if i * i > b {
                return i;
            }
        }
        if b > 3 {
            return 77;
        } else {
            a + 50
        }
    }

    fn break_and_continue_with_labels(a, b) {
        let mut total = 0;
        'rows: for row in 0..a {
            let mut col = 0;
            while col < b {
                col += 1;
                if col == 2 {
                    continue;
                }
                if row + col == 9 {
                    continue 'rows;
                }
                if total > 60 {
                    break 'rows;
                }
                if col > row + 3 {
                    break;
                }
                total += row + col;
            }
            total += 1;
        }
        total
    }

    fn loops_and_blocks_give_values(a, b) {
        let mut n = a.abs() + 1;
        let mut steps = 0;
        let steps = loop {
            if n == 1 {
                break steps;
            }
            n = if n % 2 == 0 { n / 2 } else { 3 * n + 1 };
            steps += 1;
        };
        let bonus = 'pick: {
            if b < 0 {
                break 'pick 1000;
            }
            b * 100
        };
        steps + bonus
    }

    fn ranges_of_every_kind(a, b) {
        let (mut hash, step) = (0i32, b.unsigned_abs() as usize + 1);
        for i in a..=b { hash = hash.wrapping_mul(31).wrapping_add(i); }
        for i in (a..b).rev() { hash = hash.wrapping_mul(31).wrapping_add(i); }
        for i in (a..20).step_by(step) { hash = hash.wrapping_mul(31).wrapping_add(i); }
        for i in (a..=20).rev().step_by(step) { hash = hash.wrapping_mul(31).wrapping_add(i); }
        for i in (a..20).step_by(step).rev() { hash = hash.wrapping_mul(31).wrapping_add(i); }
        for i in (i8::MIN..=i8::MAX).step_by(step * 50) { hash = hash.wrapping_mul(31).wrapping_add(i as i32); }
        for i in 250..=u8::MAX { hash ^= i as i32; }
        hash
    }

    fn variables_are_copied_not_shared(a, b) {
        let mut x = a;
        let before = x;
        x += 1;
        let bumped = bump(x);
        let mut pair = (x, b);
        pair.1 *= 2;
        (pair.0, x) = (pair.1, pair.0);
        let read_first = x + { x += 10; x };
        before + 3 * x + 7 * bumped + 11 * pair.0 + 13 * read_first
    }

    fn variables_can_be_set_later(a, b) {
        let later;
        if a > b {
            later = 1;
        } else if a == b {
            return 0;
        } else {
            later = b;
        }
        let mut kept = (1, 2);
        for _ in 0..a {
            kept = (kept.1, kept.0 + kept.1);
        }
        later + kept.0
    }

    fn the_right_side_runs_only_if_needed(a, b) {
        let mut runs = 0;
        let either = a > 3 || { runs += 1; b > 3 };
        let both = b != 0 && a / b > 1;
        runs * 100 + either as i32 * 10 + both as i32
    }

    fn literals_infer_as_in_rust(a, b) {
        let (mut s, mut n) = (256 / 2, 0);
        while s > 0 {
            s /= 2;
            n += 1;
        }
        let wide = 1 << (a + 34);
        let wide: u64 = wide;
        assert_eq!(n, 8);
        n + (wide >> 32) as i32
    }

    fn comptime_loops_unroll(a, b) {
        const WEIGHTS: [i32; 4] = [3, 5, 7, 11];
        let mut total = WEIGHTS[0] + WEIGHTS.len() as i32;
        for weight in comptime!(WEIGHTS) {
            if weight == a {
                continue;
            }
            if weight == b {
                break;
            }
            total += weight;
        }
        total
    }
}

#[iris_fn]
fn bump(mut value: i32) -> i32 {
    value += 5;
    value
}

#[iris_kernel]
fn mark_run_starts(values: View<i32>, starts: View<bool>) {
    let i = program_id();
    starts[i] = i == 0 || values[i - 1] != values[i];
}

#[iris::test(ranks = [1], devices = all)]
fn a_short_circuit_makes_no_access(ctx: &Context) -> Result<()> {
    let starts = ctx.zeros::<bool>(5)?;
    mark_run_starts::launch(ctx, 5, &ctx.from_slice(&[4, 4, 5, 5, 4])?, &starts)?;
    assert_eq!(starts.to_vec()?, [true, false, true, false, true]);
    Ok(())
}

#[iris_kernel]
fn whereabouts(out: Matrix<usize>) {
    let ((x, y, z), (width, height, depth)) = (program_ids(), program_counts());
    let row = out.row((z * height + y) * width + x);
    row[0] = x + 10 * y + 100 * z;
    row[1] = program_count() + 10 * height + 100 * depth;
    row[2] = rank().index() + 10 * next_rank().index() + 100 * previous_rank().index();
    for peer in ranks().rev() {
        row[3] = row[3] * 10 + peer.index() + (peer == rank()) as usize * world_size();
    }
}

#[iris::test(ranks = [1, 3], devices = all)]
fn a_program_knows_its_place_in_the_grid_and_the_world(ctx: &Context) -> Result<()> {
    let out = ctx.zeros::<usize>([24, 4])?;
    whereabouts::launch(ctx, [4, 3, 2], &out)?;
    let (own, n) = (ctx.rank().index(), ctx.world_size());
    let ring = own + 10 * ((own + 1) % n) + 100 * ((own + n - 1) % n);
    let digits = (0..n).rev().fold(0, |digits, peer| digits * 10 + peer + usize::from(peer == own) * n);
    let expected = (0..24).flat_map(|i| [i % 4 + 10 * (i / 4 % 3) + 100 * (i / 12), 234, ring, digits]);
    assert_eq!(out.to_vec()?, Vec::from_iter(expected));
    Ok(())
}
