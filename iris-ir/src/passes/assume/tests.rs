//! Which facts a kernel asks for, and when the host finds that they hold. `tests/passes/files/assume.ir` shows what the
//! passes make of them.

use super::fast_variant;
use crate::abi::Peer;
use crate::ir::Kernel;

/// The facts of a kernel with this body. None of its parameters is known to be a view.
fn facts(body: &str) -> Vec<String> {
    let kernel: Kernel =
        format!("kernel k(%a: ptr, %m: u64, %n: u64) {{\n%id: u64 = program_id 0\n{body}\n}}")
            .parse()
            .unwrap();
    let text = fast_variant(&kernel, &[]).map(|fast| fast.to_string()).unwrap_or_default();
    text.lines().filter_map(|line| line.trim().strip_prefix("assume ")).map(Into::into).collect()
}

#[test]
fn alignment_is_asked_only_where_it_would_align_a_tile() {
    let store_at = |index: &str, tile: &str| {
        facts(&format!("%i: u64 = {index}\n%p: ptr = offset %a by %i f32\nstore 0.0_f32 to f32{tile} at %p"))
    };
    assert_eq!(store_at("mul %id, 64", "[64]"), ["multiple %a of 16"]);
    assert_eq!(store_at("mul %id, %n", "[64]"), ["multiple %a of 16", "multiple %n of 4"]);
    assert_eq!(store_at("mul %n, 2", "[64]"), ["multiple %a of 16", "multiple %n of 2"]);
    assert_eq!(store_at("mul %id, 6", "[6]"), ["multiple %a of 8"]);
    for (index, tile) in
        [("mul %id, 7", "[7]"), ("mul %id, 3", "[64]"), ("mul %m, %n", "[64]"), ("div %n, 2", "[64]")]
    {
        assert!(store_at(index, tile).is_empty(), "{index}");
    }
}

#[test]
fn the_grid_is_limited_only_by_a_check_that_every_program_makes() {
    let check =
        "%bad: bool = ge %id, %n\nstop if %bad with index_out_of_range(%id, %n)\nstore 0_u8 to u8[3] at %a";
    assert_eq!(facts(check), ["grid 0 within %n / 1"]);
    assert!(facts(&format!("%spare: bool = ge %id, %m\nif %spare {{\nreturn\n}}\n{check}")).is_empty());
}

/// Whether `fact` holds for these arguments, in a grid of three programs.
fn holds(fact: &str, mut words: [u64; 6]) -> bool {
    let text =
        format!("kernel k(%a: ptr, %b: ptr, %m: u64, %n: u64, %s: u64, %t: ptr) {{\nassume {fact}\n}}");
    let peers = [Peer::at(0), Peer::default(), Peer::at(4096).without_atomics()];
    let kernel: Kernel = text.parse().unwrap();
    kernel.facts.iter().all(|fact| fact.establish(&mut words, [3, 1, 1], &peers))
}

#[test]
fn a_rank_must_be_on_this_host() {
    let ranks = |fact| [0, 1, 2, 3, 16_384, u64::MAX].map(|rank| holds(fact, [0, 0, rank, 0, 0, 0]));
    assert_eq!(ranks("translated %t = %a to rank %m"), [true, false, true, false, false, false]);
    assert_eq!(ranks("atomics on rank %m"), [true, false, false, false, false, false]);
}

#[test]
fn views_are_disjoint_up_to_their_last_bytes() {
    // The matrix has two rows of two, five elements apart, so it ends 28 bytes after its start.
    let fact = "disjoint f32[%m, %m] at %a, stride %s and u8[%n] at %b";
    let at = |b, len| holds(fact, [100, b, 2, len, 5, 0]);
    assert_eq!([at(128, 9), at(127, 9), at(91, 9), at(92, 9), at(110, 0)], [true, false, true, false, true]);

    let translated = "translated %t = %a to rank %m\nassume disjoint u8[%n] at %a and u8[%n] at %t";
    assert_eq!([0, 2].map(|rank| holds(translated, [100, 0, rank, 64, 0, 0])), [false, true]);
}

#[test]
fn bounds_hold_up_to_equality() {
    assert_eq!([47, 48].map(|len| holds("grid 0 within %n / 16", [0, 0, 0, len, 0, 0])), [false, true]);
    assert_eq!([4, 5].map(|n| holds("at_most %m, %n", [0, 0, 5, n, 0, 0])), [false, true]);
    assert_eq!([8, 48].map(|a| holds("multiple %a of 16", [a, 0, 0, 0, 0, 0])), [false, true]);
}
