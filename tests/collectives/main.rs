//! The collectives, on every device.

mod agreement;
mod checks;
mod counts;
mod disagreement;
mod extremes;
mod groups;
mod logging;
mod reductions;
mod sharing;
mod steps;
mod stress;
mod transfers;

use iris::prelude::*;

use checks::*;

const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Atomic];
