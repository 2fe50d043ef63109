//! A signal comes after the whole program's data, and a wait before it.

use iris::compiler::{Gfx, Sm, Target};
use iris::prelude::*;

use crate::assembly::{Listing, gpus};

#[iris_kernel]
pub fn send(src: View<f32>, dst: Symmetric<f32>, signals: Signals, peer: Rank) {
    let at = program_id() * 1024;
    put_signal(src.tile::<1024>(at), dst.tile::<1024>(at), signals.at(program_id()), peer);
}

#[iris_kernel]
pub fn receive(src: Symmetric<f32>, dst: View<f32>, signals: Signals) {
    let at = program_id() * 1024;
    wait(signals.at(program_id()), 1);
    copy(src.tile::<1024>(at), dst.tile::<1024>(at));
}

/// Checks that there is a line with each of `texts`, in this order, and no tile access among them.
fn assert_sequence(listing: &Listing, texts: &[&str]) {
    let is_relevant = |line: &&String| {
        ["v4", "x4"].iter().any(|wide| line.split(' ').next().unwrap().contains(wide))
            && line.contains("global")
            || texts.iter().any(|text| line.contains(text))
    };
    let lines: Vec<_> = listing.0.iter().filter(is_relevant).collect();
    let matches = |window: &[&String]| window.iter().zip(texts).all(|(line, text)| line.contains(text));
    assert!(lines.windows(texts.len()).any(matches), "no {texts:?} in:\n{listing}");
}

#[test]
fn a_signal_is_a_release_to_the_system_after_a_barrier() -> iris::Result<()> {
    let listing = |target| Ok::<_, iris::Error>(Listing::new(send::kernel()?.ir(), target));
    assert_sequence(&listing(Target::Nvidia(Sm::Sm90))?, &["bar.sync", "red.release.sys.global.add.u64"]);
    assert_sequence(
        &listing(Target::Amd(Gfx::Gfx942))?,
        &["s_barrier", "buffer_wbl2 sc0 sc1", "global_atomic_add_x2"],
    );
    for gfx in [Gfx::Gfx90a, Gfx::Gfx942, Gfx::Gfx950] {
        assert_sequence(
            &listing(Target::Amd(gfx))?,
            &["buffer_wbl2", "s_waitcnt vmcnt(0)", "global_atomic_add_x2"],
        );
    }
    Ok(())
}

#[test]
fn a_wait_is_an_acquire_from_the_system_before_a_barrier() -> iris::Result<()> {
    let listing = |target| Ok::<_, iris::Error>(Listing::new(receive::kernel()?.ir(), target));
    assert_sequence(&listing(Target::Nvidia(Sm::Sm90))?, &["ld.acquire.sys.global.b64", "bar.sync"]);
    assert_sequence(&listing(Target::Amd(Gfx::Gfx942))?, &["buffer_inv sc0 sc1", "s_barrier"]);
    Ok(())
}

#[test]
fn both_sides_move_sixteen_bytes_at_a_time() -> iris::Result<()> {
    for kernel in [send::kernel()?, receive::kernel()?] {
        for target in gpus() {
            let listing = Listing::new(kernel.ir(), target);
            assert!(listing.has_wide_copy("", ""), "{kernel:?} on {target}:\n{listing}");
        }
    }
    Ok(())
}
