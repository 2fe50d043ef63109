//! A kernel reads the table of heaps once for each peer, however many accesses it makes.

use std::mem::offset_of;

use iris::compiler::{Sm, Target};
use iris::kernel::Kernel;
use iris::kernels::transfer;
use iris::prelude::*;
use iris_ir::abi::Environment;

use crate::assembly::Listing;

#[iris_kernel]
fn many_accesses(
    a: Symmetric<f32>,
    b: Symmetric<f32>,
    signals: Signals,
    left: Rank,
    right: Rank,
    rounds: usize,
) {
    for round in 0..rounds {
        let at = round * 256;
        get(a.tile::<256>(at), b.tile::<256>(at), left);
        put(b.tile::<256>(at), a.tile::<256>(at), right);
        store(b.tile::<256>(at).on(right), load(b.tile::<256>(at).on(left)) + 1.0);
        signal_add(signals.at(0), 1, right);
    }
}

/// The lines of the kernel's PTX, and the numbers of those that read the table.
fn table_reads(kernel: &Kernel) -> (Listing, Vec<usize>) {
    let listing = Listing::new(kernel.ir(), Target::Nvidia(Sm::Sm90));
    let offset = |line: &str| line.strip_suffix(']')?.rsplit_once('+')?.1.parse().ok();
    let reads_table = |line: &String| {
        line.starts_with("ld.global.nc") && offset(line) >= Some(offset_of!(Environment, peers))
    };
    let reads = (0..listing.0.len()).filter(|&line| reads_table(&listing.0[line])).collect();
    (listing, reads)
}

#[test]
fn transfers_translate_once_for_each_peer() -> iris::Result<()> {
    let (load, store) = (LoadCache::Default, StoreCache::Default);
    for (kernel, peers) in [
        (transfer::put::kernel::<f32, 1024>(load, store)?, 1),
        (transfer::get::kernel::<f32, 1024>(load, store)?, 1),
        (transfer::copy::kernel::<f32, 1024>(load, store)?, 2),
    ] {
        let (listing, reads) = table_reads(kernel);
        assert_eq!(reads.len(), peers, "{listing}");
    }
    Ok(())
}

#[test]
fn a_loop_over_several_buffers_translates_before_it_starts() -> iris::Result<()> {
    let (listing, reads) = table_reads(many_accesses::kernel()?);
    assert_eq!(reads.len(), 2, "{listing}");
    let jumps_back_to = |label: usize| {
        let name = listing.0[label].strip_suffix(':');
        name.is_some_and(|name| {
            listing.0[label..].iter().any(|line| line.contains("bra") && line.ends_with(name))
        })
    };
    let first_loop = (0..listing.0.len()).find(|&line| jumps_back_to(line));
    assert!(Some(reads[1]) < first_loop, "{listing}");
    Ok(())
}
