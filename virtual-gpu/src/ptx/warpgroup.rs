//! The instructions that the four warps of a warpgroup execute together: `wgmma` and `setmaxnreg`.

use super::decode::{Decoder, Literal, Operand, unknown};
use super::types::Type;
use super::{Collective, Format, Op, Parsed, Warpgroup, Wgmma};

pub fn decode(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    d.require("sync")?;
    d.require("aligned")?;
    d.require_specific_target(if d.opcode == "wgmma" { 90..=90 } else { 90..=u32::MAX })?;
    d.symbols.kernel.uses_warpgroups = true;
    let instruction = if d.opcode == "setmaxnreg" {
        d.require("u32")?;
        let (increases, count) = (d.one_of(&[("inc", true), ("dec", false)])?, d.immediate()?);
        if !(24..=256).contains(&count) || !count.is_multiple_of(8) {
            return Err(format!("a thread cannot have {count} registers"));
        }
        Warpgroup::SetRegisters { count: count as u32, increases }
    } else if d.flag("fence") {
        Warpgroup::Fence
    } else if d.flag("commit_group") {
        Warpgroup::Commit
    } else if d.flag("wait_group") {
        Warpgroup::Wait(d.immediate()? as usize)
    } else {
        d.require("mma_async")?;
        d.symbols.kernel.has_async_accesses = true;
        Warpgroup::Mma(mma(d)?)
    };
    d.implied(u32::MAX.into());
    Ok(Op::Collective(Collective::Warpgroup(instruction)))
}

fn mma(d: &mut Decoder<'_, '_>) -> Parsed<Wgmma> {
    let columns = d.take(|shape| shape.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok());
    let Some(columns) = columns.filter(|columns| (8..=256).contains(columns) && columns.is_multiple_of(8))
    else {
        return unknown();
    };
    let factors = match [d.ty()?, d.ty()?, d.ty()?].map(Type::format) {
        [Some(Format::F32), Some(a @ (Format::F16 | Format::Bf16)), Some(b)] if a == b => a,
        _ => return unknown(),
    };
    d.exactly(columns / 2, Decoder::results)?;
    let is_a_in_registers = matches!(d.peek(), Some(Operand::Vector(_)));
    match is_a_in_registers {
        true => d.exactly(4, |d| d.source_vector(Type::U32))?,
        false => d.source(Type::U64)?,
    }
    d.source(Type::U64)?;
    let may_accumulate = !matches!(d.peek(), Some(Operand::Literal(Literal::Integer(0))));
    let accumulates_if = !d.predicate()?;
    if may_accumulate {
        d.read_results();
    }
    let mut option = |off: i64, on: i64| match d.immediate()? as i64 {
        value if value == off || value == on => Ok(value == on),
        value => Err(format!("expected {off} or {on}, found {value}")),
    };
    let is_negated = option(1, -1)? != option(1, -1)?;
    let is_transposed = [!is_a_in_registers && option(0, 1)?, option(0, 1)?];
    Ok(Wgmma { factors, columns, is_a_in_registers, accumulates_if, is_negated, is_transposed })
}
