//! Moves a word between the threads of a warp.
//!
//! `ds_bpermute` can make any move, but it goes through the LDS unit and must be waited for. DPP moves words within each
//! *row* of 16 threads at the speed of arithmetic, and LLVM can often fold it into the instruction that uses the word.

use crate::lower::{Emitter, Val, ok};
use crate::target::Gfx;

/// The threads in a row.
const ROW: u32 = 16;

/// The `word` of the warp's thread number `lane`.
pub fn from_lane<'c>(e: &Emitter<'c>, word: Val<'c>, lane: Val<'c>) -> Val<'c> {
    e.intrinsic("llvm.amdgcn.ds.bpermute", &[e.shl(lane, 2), word])
}

/// The `word` of the thread whose number differs from `thread` by the bits of `mask`.
pub fn xor<'c>(e: &Emitter<'c>, gfx: Gfx, thread: Val<'c>, word: Val<'c>, mask: u32) -> Val<'c> {
    /// The DPP control for any XOR within a row, which only RDNA has.
    const ROW_XMASK: u32 = 0x160;
    match gfx {
        _ if mask == 0 => word,
        Gfx::Gfx1100 | Gfx::Gfx1201 if mask < ROW => dpp(e, word, ROW_XMASK + mask),
        Gfx::Gfx1100 | Gfx::Gfx1201 => from_other_row(e, word, mask % ROW),
        _ if mask < ROW => xor_in_row(e, word, mask),
        Gfx::Gfx950 => {
            let distances = [ROW, 2 * ROW].into_iter().filter(|distance| mask & distance != 0);
            distances
                .fold(xor_in_row(e, word, mask % ROW), |word, distance| swap_rows(e, thread, word, distance))
        }
        Gfx::Gfx90a | Gfx::Gfx942 if mask < 2 * ROW => {
            // A swizzle needs no register for the lane. Its pattern is the masks for XOR, OR and AND, of 5 bits each.
            e.intrinsic("llvm.amdgcn.ds.swizzle", &[word, e.u32(mask << 10 | 0x1f)])
        }
        Gfx::Gfx90a | Gfx::Gfx942 => from_lane(e, word, e.and(e.xor(thread, mask), gfx.warp().width() - 1)),
    }
}

fn dpp<'c>(e: &Emitter<'c>, word: Val<'c>, control: u32) -> Val<'c> {
    let (all_rows, all_banks, ty) = (e.u32(0xf), e.u32(0xf), word.get_type());
    let args = [e.poison(ty), word, e.u32(control), all_rows, all_banks, e.bool(true)];
    e.overloaded("llvm.amdgcn.update.dpp", &[ty], &args)
}

/// On CDNA, one DPP makes an XOR by 1, 2, 3, 7, 8 or 15. Any other takes two.
fn xor_in_row<'c>(e: &Emitter<'c>, word: Val<'c>, mask: u32) -> Val<'c> {
    const ROW_ROTATE_BY_8: u32 = 0x128;
    const ROW_MIRROR: u32 = 0x140;
    const ROW_HALF_MIRROR: u32 = 0x141;
    let (control, done) = match mask {
        0 => return word,
        // `quad_perm`, which has two bits for the source of each of four threads.
        1..4 => ((0..4).map(|lane| (lane ^ mask) << (2 * lane)).sum(), mask),
        4..8 => (ROW_HALF_MIRROR, 7),
        8..12 => (ROW_ROTATE_BY_8, 8),
        _ => (ROW_MIRROR, 15),
    };
    xor_in_row(e, dpp(e, word, control), mask ^ done)
}

/// On RDNA, reads the other row of the warp, at the place that differs from this thread's by `mask`.
fn from_other_row<'c>(e: &Emitter<'c>, word: Val<'c>, mask: u32) -> Val<'c> {
    // Four bits for the source of each thread, in two words.
    let sources = |first: u32| e.u32((0..8).map(|index| ((first + index) ^ mask) << (4 * index)).sum());
    let args = [e.poison(word.get_type()), word, sources(0), sources(8), e.bool(false), e.bool(true)];
    e.overloaded("llvm.amdgcn.permlanex16", &[word.get_type()], &args)
}

/// On gfx950, an XOR by 16 or 32. Given `word` twice, the instruction returns the word of the lower and the word of the
/// higher thread of each pair.
fn swap_rows<'c>(e: &Emitter<'c>, thread: Val<'c>, word: Val<'c>, distance: u32) -> Val<'c> {
    let args = [word, word, e.bool(false), e.bool(false)];
    let pair = e.intrinsic(&format!("llvm.amdgcn.permlane{distance}.swap"), &args).into_struct_value();
    let [lower, higher] = [0, 1].map(|index| ok(e.builder.build_extract_value(pair, index, "")));
    e.select(e.ne(e.and(thread, distance), 0), lower, higher)
}
