//! Divides a host's cores among its ranks, which a launcher may have bound to cores of their own.

use std::num::NonZeroUsize;
use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity};

use super::CollectiveGuard;
use crate::error::Result;
use crate::operation::Operation;

impl CollectiveGuard<'_> {
    /// How many cores this rank can keep busy while its peers do the same. Collective.
    pub fn share_of_cores(&mut self) -> Result<usize> {
        // If the system does not say, all ranks seem to have the same cores.
        let allowed = sched_getaffinity(None).ok();
        let is_allowed = |core| allowed.is_none_or(|set| set.is_set(core));
        let last = (0..CpuSet::MAX_CPU).rfind(|&core| is_allowed(core)).unwrap_or(0);
        let own: Vec<u8> = (0..=last).map(|core| is_allowed(core).into()).collect();
        let all = self.all_gather_on_host(Operation::new("init"), &own)?;
        Ok(share(&own, &all, thread::available_parallelism().map_or(1, NonZeroUsize::get)))
    }
}

/// Divides each core among the ranks that may use it. A rank's mask has a 1 for each core that it may use, and `all`
/// includes `own`. `usable` is the number of those cores, or less under a CPU quota.
fn share(own: &[u8], all: &[Vec<u8>], usable: usize) -> usize {
    let users = |core: usize| all.iter().filter(|mask| mask.get(core) == Some(&1)).count();
    let parts: Vec<_> =
        (0..own.len()).filter(|&core| own[core] == 1).map(|core| 1.0 / users(core) as f64).collect();
    let cores = parts.iter().sum::<f64>() / parts.len() as f64 * usable as f64;
    // Three thirds must not round down to nothing.
    ((cores + 1e-6) as usize).max(1)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    #[test]
    fn a_core_is_divided_only_among_the_ranks_that_may_use_it() {
        let first_share = |bindings: &[Range<usize>], usable| {
            let mask = |cores: &Range<usize>| (0..64).map(|core| cores.contains(&core).into()).collect();
            let all: Vec<Vec<u8>> = bindings.iter().map(mask).collect();
            share(&all[0], &all, usable)
        };
        assert_eq!(first_share(&[0..48, 0..48, 0..48], 48), 16);
        assert_eq!(first_share(&[0..16, 16..32, 32..48], 16), 16);
        assert_eq!(first_share(&[0..32, 0..32, 32..64, 32..64], 32), 16);
        assert_eq!(first_share(&[0..8, 4..12], 8), 6);
        assert_eq!(first_share(&[0..64, 0..64], 8), 4);
        assert_eq!(first_share(&[0..1, 0..1, 0..1], 1), 1);
    }
}
