//! Each cache modifier, on each operation, local and remote.

use iris::compiler::{Gfx, Sm, Target};
use iris::kernel::Kernel;
use iris::kernels::transfer::{self, GPU_TILE_BYTES as BLOCK};
use iris::prelude::*;

use crate::assembly::{LOAD_CACHES, Listing, STORE_CACHES, amd, load_modifier, store_modifier};

#[iris_kernel]
fn local_load_and_store(
    src: View<u16>,
    dst: View<u16>,
    #[comptime] read: LoadCache,
    #[comptime] write: StoreCache,
) {
    store(dst.tile::<BLOCK>(0).cache(write), load(src.tile::<BLOCK>(0).cache(read)) + 1);
}

#[iris_kernel]
fn remote_load_and_store(
    src: Symmetric<u16>,
    dst: Symmetric<u16>,
    peer: Rank,
    #[comptime] read: LoadCache,
    #[comptime] write: StoreCache,
) {
    store(dst.tile::<BLOCK>(0).on(peer).cache(write), load(src.tile::<BLOCK>(0).on(peer).cache(read)) + 1);
}

#[iris_kernel]
fn local_copy(src: View<u16>, dst: View<u16>, #[comptime] read: LoadCache, #[comptime] write: StoreCache) {
    copy(src.tile::<BLOCK>(0).cache(read), dst.tile::<BLOCK>(0).cache(write));
}

type Instantiate = fn(LoadCache, StoreCache) -> iris::Result<&'static Kernel>;

/// Checks that a kernel's modifiers reach its accesses, on one target of each vendor.
fn check(instantiate: Instantiate) -> iris::Result<()> {
    check_on(&[Target::Amd(Gfx::Gfx942), Target::Nvidia(Sm::Sm90)], instantiate)
}

/// Checks the wide accesses of full tiles, and the narrow ones of all others.
fn check_on(targets: &[Target], instantiate: Instantiate) -> iris::Result<()> {
    for (load, store) in LOAD_CACHES.into_iter().zip(STORE_CACHES) {
        for &target in targets {
            let listing = Listing::new(instantiate(load, store)?.ir(), target);
            let (load, store) = (load_modifier(target, load), store_modifier(target, store));
            assert!(listing.has_wide_copy(load, store), "{load:?} and {store:?} on {target}:\n{listing}");
            // A fault's record has words of 4 and 8 bytes.
            for transfer in listing.transfers().filter(|transfer| [2, 16].contains(&transfer.bytes)) {
                assert_eq!(
                    transfer.modifier,
                    if transfer.is_store { store } else { load },
                    "{target}:\n{listing}"
                );
            }
        }
    }
    Ok(())
}

/// Each of AMD's generations has its own cache bits.
#[test]
fn on_a_local_load_and_store() -> iris::Result<()> {
    check_on(&Vec::from_iter(amd().chain([Target::Nvidia(Sm::Sm90)])), local_load_and_store::kernel)
}

#[test]
fn on_a_remote_load_and_store() -> iris::Result<()> {
    check(remote_load_and_store::kernel)
}

#[test]
fn on_a_local_copy() -> iris::Result<()> {
    check(local_copy::kernel)
}

#[test]
fn on_put() -> iris::Result<()> {
    check(transfer::put::kernel::<u16, BLOCK>)
}

#[test]
fn on_get() -> iris::Result<()> {
    check(transfer::get::kernel::<u16, BLOCK>)
}

#[test]
fn on_a_copy_between_ranks() -> iris::Result<()> {
    check(transfer::copy::kernel::<u16, BLOCK>)
}

#[iris_kernel]
fn swap(data: View<u32>, out: View<u32>, keep: bool, #[comptime] cache: StoreCache) {
    let old = load(data.at(0));
    store(data.at(0).cache(cache), 7u32);
    if keep {
        store(out.at(0), old);
    }
}

#[test]
fn a_load_is_not_moved_below_a_store_with_a_modifier() -> iris::Result<()> {
    for cache in STORE_CACHES {
        let listing = Listing::new(swap::kernel(cache)?.ir(), Target::Nvidia(Sm::Sm90));
        let first = listing.transfers().next();
        assert!(first.is_some_and(|transfer| !transfer.is_store), "{cache:?}:\n{listing}");
    }
    Ok(())
}
