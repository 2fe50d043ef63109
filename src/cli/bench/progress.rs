//! Which row is being measured, shown on a terminal.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that stays until it is dropped. It stands still: a thread that animated it would disturb the measurement.
pub fn show(done: usize, rows: usize, row: impl Display) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} rows done, measuring {msg}");
    let bar = ProgressBar::new(rows as u64)
        .with_style(style.expect("the template is valid"))
        .with_position(done as u64)
        .with_message(row.to_string())
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
