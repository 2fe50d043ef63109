//! Turns counts into a time for H100s on an NVSwitch. The rates are NVIDIA's peaks. The latencies are assumptions.

use crate::machine::Measurement;

const LAUNCH_US: f64 = 2.0;
const CROSSING_US: f64 = 1.0;
/// A system fence waits for the acknowledgements of earlier stores, which is a round trip.
const FENCE_US: f64 = 2.0 * CROSSING_US;
const LINK_GB_PER_S: f64 = 450.0;
const MATRIX_TFLOP_PER_S: f64 = 989.0;

pub fn describe() -> String {
    format!(
        "{LAUNCH_US} µs a launch, {FENCE_US} µs a system fence, {CROSSING_US} µs a crossing, \
         {LINK_GB_PER_S} GB/s a link and {MATRIX_TFLOP_PER_S} TFLOP/s"
    )
}

/// The latencies on the critical path, plus the time of the transfers and the products. If those two `may_overlap`,
/// only the transfers that stall a product add to its time.
pub fn microseconds(measured: &Measurement, may_overlap: bool) -> f64 {
    let depth = measured.depth;
    let latency = f64::from(depth.launches) * LAUNCH_US
        + f64::from(depth.system_fences) * FENCE_US
        + f64::from(depth.crossings) * CROSSING_US;
    let transfers = measured.phased_link_bytes as f64 / (LINK_GB_PER_S * 1e3);
    let products = measured.matrix_flops as f64 / (MATRIX_TFLOP_PER_S * 1e6);
    let exposed = if may_overlap { measured.stalling_share() } else { 1.0 };
    latency + transfers.max(products + exposed * transfers)
}
