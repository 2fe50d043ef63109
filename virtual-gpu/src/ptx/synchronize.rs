//! The instructions that synchronise threads: barriers, and the warp-wide instructions.

use super::decode::{Decoder, unknown};
use super::types::{Kind, Type};
use super::{Barrier, Collective, Format, Mbarrier, Op, Parsed, Reduction, Shuffle, Vote};

pub fn decode(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    let opcode = d.opcode;
    match opcode {
        "bar" if d.flag("warp") => {
            d.require("sync")?;
            d.source(Type::U32).map(|()| Op::Collective(Collective::Sync))
        }
        "bar" | "barrier" => barrier(d).map(Op::Barrier),
        "mbarrier" => mbarrier(d),
        "nanosleep" => d.require("u32").and_then(|()| d.source(Type::U32)).map(|()| Op::Sleep),
        "activemask" => d.require("b32").and_then(|()| d.result()).map(|()| Op::ActiveMask),
        "shfl" | "vote" | "redux" | "elect" => {
            d.require("sync")?;
            let collective = exchange(d)?;
            d.source(Type::U32).map(|()| Op::Collective(collective))
        }
        _ => {
            d.require("sync")?;
            d.require("aligned")?;
            let collective = if d.opcode == "mma" { mma(d)? } else { matrix_access(d)? };
            d.implied(u32::MAX.into());
            Ok(Op::Collective(collective))
        }
    }
}

fn barrier(d: &mut Decoder<'_, '_>) -> Parsed<Barrier> {
    d.flag("cta");
    let is_aligned = d.opcode == "bar" || d.flag("aligned");
    let (waits, reduces) =
        d.one_of(&[("sync", (true, false)), ("arrive", (false, false)), ("red", (true, true))])?;
    if reduces {
        d.result()?;
    }
    d.source(Type::U32)?;
    // `bar.arrive` must have a count.
    if !waits || d.operands_left() > usize::from(reduces) {
        d.source(Type::U32)?
    } else {
        d.implied(0)
    }
    if !reduces {
        return Ok(Barrier { waits, is_aligned, reduction: None });
    }
    let vote = d.one_of(&[("and", Vote::All), ("or", Vote::Any), ("popc", Vote::Count)])?;
    d.require(if vote == Vote::Count { "u32" } else { "pred" })?;
    Ok(Barrier { waits, is_aligned, reduction: Some((vote, d.predicate()?)) })
}

/// `shfl`, `vote`, `elect` and `redux`, up to their mask.
fn exchange(d: &mut Decoder<'_, '_>) -> Parsed<Collective> {
    match d.opcode {
        "shfl" => {
            d.require("b32")?;
            let modes = [
                ("up", Shuffle::Up),
                ("down", Shuffle::Down),
                ("bfly", Shuffle::Butterfly),
                ("idx", Shuffle::Index),
            ];
            d.result_and_predicate()?;
            (0..3).try_for_each(|_| d.source(Type::U32))?;
            d.one_of(&modes).map(Collective::Shuffle)
        }
        "elect" => {
            d.require_target(90)?;
            if d.result_and_predicate()? { Ok(Collective::Elect) } else { Err("expected `d|p`".into()) }
        }
        "vote" => {
            let votes =
                [("all", Vote::All), ("any", Vote::Any), ("uni", Vote::Uniform), ("ballot", Vote::Ballot)];
            let vote = d.one_of(&votes)?;
            d.require(if vote == Vote::Ballot { "b32" } else { "pred" })?;
            d.result()?;
            Ok(Collective::Vote(vote, d.predicate()?))
        }
        _ => {
            let ty = d.one_of(&[("b32", Kind::Bits), ("u32", Kind::Unsigned), ("s32", Kind::Signed)])?;
            let reductions = match ty {
                Kind::Bits => [("and", Reduction::And), ("or", Reduction::Or), ("xor", Reduction::Xor)],
                _ => {
                    let is_signed = ty == Kind::Signed;
                    [
                        ("add", Reduction::Add),
                        ("min", Reduction::Min { is_signed }),
                        ("max", Reduction::Max { is_signed }),
                    ]
                }
            };
            d.signature(&[Type::U32])?;
            d.one_of(&reductions).map(Collective::Reduce)
        }
    }
}

/// `ldmatrix` and `stmatrix`.
fn matrix_access(d: &mut Decoder<'_, '_>) -> Parsed<Collective> {
    d.require("m8n8")?;
    d.require("b16")?;
    let (count, is_transposed, space) =
        (d.one_of(&[("x1", 1), ("x2", 2), ("x4", 4)])?, d.flag("trans"), d.space());
    if d.opcode == "ldmatrix" {
        d.exactly(count, Decoder::results)?;
        return Ok(Collective::LoadMatrix { address: d.address(space)?, is_transposed });
    }
    d.require_target(90)?;
    let address = d.address(space)?;
    d.exactly(count, |d| d.source_vector(Type::U32))?;
    Ok(Collective::StoreMatrix { address, is_transposed })
}

fn mma(d: &mut Decoder<'_, '_>) -> Parsed<Collective> {
    let depth = d.one_of(&[("m16n8k8", 8), ("m16n8k16", 16)])?;
    let layouts = [("row", true), ("col", false)];
    if (d.one_of(&layouts)?, d.one_of(&layouts)?) != (true, false) {
        return unknown();
    }
    let accumulator = d.ty()?;
    let formats = [accumulator, d.ty()?, d.ty()?, d.ty()?].map(Type::format);
    let [Some(Format::F32), Some(factors @ (Format::F16 | Format::Bf16)), second, Some(Format::F32)] =
        formats
    else {
        return unknown();
    };
    if second != Some(factors) {
        return unknown();
    }
    d.exactly(4, Decoder::results)?;
    for (count, ty) in [(depth / 4, Type::U32), (depth / 8, Type::U32), (4, accumulator)] {
        d.exactly(count, |d| d.source_vector(ty))?;
    }
    Ok(Collective::Mma { factors, depth })
}

/// Decodes `mbarrier`. Its orderings have the scope `.cta`, and can be ignored because a block's threads always see
/// each other's stores here.
fn mbarrier(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    d.require("b64")?;
    let space = d.space();
    if d.flag("init") {
        let address = d.address(space)?;
        d.source(Type::U32).map(|()| Op::Mbarrier(address, Mbarrier::Init))
    } else if d.flag("inval") {
        Ok(Op::Mbarrier(d.address(space)?, Mbarrier::Invalidate))
    } else if let Some(drops) = d.choice(&[("arrive", false), ("arrive_drop", true)]) {
        if d.flag("release") {
            d.require("cta")?;
        }
        d.result()?;
        let (may_complete, address) = (!d.flag("noComplete"), d.address(space)?);
        let expects_bytes = may_complete && d.flag("expect_tx");
        if d.has_operand() || !may_complete || expects_bytes {
            d.require_target(if may_complete { 90 } else { 80 })?;
            d.source(Type::U32)?;
        } else {
            d.implied(1);
        }
        Ok(Op::Mbarrier(address, Mbarrier::Arrive { drops, may_complete, expects_bytes }))
    } else if let Some(operation) =
        d.choice(&[("expect_tx", Mbarrier::ExpectBytes), ("complete_tx", Mbarrier::CompleteBytes)])
    {
        d.require_target(90)?;
        if d.flag("relaxed") {
            d.require("cta")?;
        }
        let address = d.address(space)?;
        d.source(Type::U32).map(|()| Op::Mbarrier(address, operation))
    } else if let Some(may_suspend) = d.choice(&[("test_wait", false), ("try_wait", true)]) {
        if d.flag("acquire") {
            d.require("cta")?;
        }
        d.result()?;
        let (by_parity, address) = (d.flag("parity"), d.address(space)?);
        d.source(if by_parity { Type::U32 } else { Type::U64 })?;
        if may_suspend {
            d.require_target(90)?;
            // Skip the time limit of `try_wait`, which is free not to wait at all.
            if d.has_operand() {
                d.source(Type::U32)?;
            }
        }
        Ok(Op::Mbarrier(address, Mbarrier::Test { by_parity }))
    } else {
        unknown()
    }
}
