//! What each operation must reach. docs/links.md has the same list.

use crate::calls::collective::{Collective, Layout};
use crate::calls::product::{Form, Product};
use crate::cases::{H100_MULTIPROCESSORS, Operation};
use crate::report::Row;

const MAX_SMALL_BYTES: usize = 32 << 10;
const MIN_LARGE_BYTES: usize = 1 << 20;

const MAX_OVER_BOUND: f64 = 1.1;
/// What a pipeline may add to the phases' bytes while it fills. A link moves it in about the time of one fence.
const FILL_BYTES: f64 = (1 << 20) as f64;
/// A collective leaves three quarters of the multiprocessors to a product on another stream.
const MAX_BLOCKS: usize = H100_MULTIPROCESSORS / 4;

/// A fused product's flags and headers may add this much to its bytes.
const FLAGS_ALLOWANCE: f64 = 1.02;
const MAX_STALLING_SHARE: f64 = 0.1;

/// The targets that `row` misses. Some compare it with the other `rows`.
pub fn missed(row: &Row, rows: &[Row]) -> Vec<String> {
    let mut missed = Misses(Vec::new());
    missed.at_most("wrong elements", row.measured.wrong as f64, 0.0);
    match row.case.operation {
        Operation::Collective(layout, _) => judge_collective(&mut missed, layout, row, rows),
        Operation::Product(_, Form::Separate, _) => {}
        Operation::Product(product, form, _) => judge_product(&mut missed, product, form, row, rows),
    }
    missed.0
}

struct Misses(Vec<String>);

impl Misses {
    fn at_most(&mut self, what: &str, found: impl Into<f64>, limit: impl Into<f64>) {
        let (found, limit) = (found.into(), limit.into());
        if found > limit {
            let [found, limit] = [found, limit].map(|number| (number * 1e3).round() / 1e3);
            self.0.push(format!("{what}: {found}, and the target is at most {limit}"));
        }
    }
}

fn judge_collective(missed: &mut Misses, layout: Layout, row: &Row, rows: &[Row]) {
    use Collective::*;
    let Row { case, measured, .. } = row;
    missed.at_most("blocks", measured.max_blocks as f64, MAX_BLOCKS as f64);
    if case.bytes() <= MAX_SMALL_BYTES
        && matches!(layout.collective, AllReduce | AllGather | ReduceScatter | AllToAll)
    {
        missed.at_most("system fences", measured.depth.system_fences, 0);
        missed.at_most("crossings", measured.depth.crossings, 1);
    }
    if case.bytes() < MIN_LARGE_BYTES {
        return;
    }
    let bound = case.bound();
    missed.at_most("bytes over the bound", measured.link_bytes as f64 / bound, MAX_OVER_BOUND);
    let phased = measured.phased_link_bytes as f64 / bound;
    missed.at_most("phased bytes over the bound", phased, MAX_OVER_BOUND + FILL_BYTES / bound);

    // These have one or two peers, whatever the world.
    if matches!(layout.collective, Send | SendReceive) {
        return;
    }
    // Two GPUs have no third to pass data on, so they may need fewer fences than any larger world.
    let is_smaller_world = |other: &&Row| {
        (other.case.name(), other.case.variant(), other.case.bytes())
            == (case.name(), case.variant(), case.bytes())
            && (3..case.gpus).contains(&other.case.gpus)
    };
    if let Some(fences) = rows.iter().filter(is_smaller_world).map(|it| it.measured.depth.system_fences).max()
    {
        missed.at_most("system fences, beside fewer GPUs", measured.depth.system_fences, fences);
    }
}

fn judge_product(missed: &mut Misses, product: Product, form: Form, row: &Row, rows: &[Row]) {
    let Row { case, measured, .. } = row;
    missed.at_most("share of the stores that stall a product", measured.stalling_share(), MAX_STALLING_SHARE);
    if !product.is_sum() {
        missed.at_most("bytes over the bound", measured.link_bytes as f64 / case.bound(), FLAGS_ALLOWANCE);
        return;
    }
    // Partial sums in `f32` are the default, and take twice the bytes for their precision.
    if form != Form::Rounded {
        return;
    }
    let is_separate = |other: &&Row| {
        matches!(other.case.operation, Operation::Product(same, Form::Separate, _) if same == product)
            && other.case.gpus == case.gpus
    };
    let separate =
        rows.iter().find(is_separate).expect("a product runs in all its forms").measured.link_bytes;
    missed.at_most(
        "bytes over the separate calls'",
        measured.link_bytes as f64 / separate as f64,
        FLAGS_ALLOWANCE,
    );
}
