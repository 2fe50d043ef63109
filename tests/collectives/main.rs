//! The collectives, on every device.

mod agreement;
mod checks;
mod counts;
mod disagreement;
mod groups;
mod logging;
mod reductions;
mod steps;
mod stress;
mod transfers;

use iris::prelude::*;

use checks::*;

const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Atomic];
