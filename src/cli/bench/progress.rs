//! Shows on a terminal which row is being measured.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Shows a bar until the result is dropped. The bar is not animated, since that thread would disturb the measurement.
pub fn show(done: usize, rows: usize, label: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} rows done, measuring {msg}");
    let bar = ProgressBar::new(rows as u64)
        .with_style(style.expect("the template is valid"))
        .with_position(done as u64)
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
