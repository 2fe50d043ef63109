//! Bulk copies, tensor maps, and the fences between their proxies and ordinary accesses.

use super::access::SCOPES;
use super::decode::{Decoder, Operand, unknown};
use super::types::Type;
use super::{Address, BulkCopy, Collective, Op, Parsed, ProxyFence, Space};
use crate::TensorMap;
use crate::tensor_map::{Field, MAX_RANK};

/// `cp.async.bulk` and its companions.
pub fn copy(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    d.require_target(90)?;
    if d.flag("commit_group") {
        return Ok(Op::CommitBulkCopies);
    } else if d.flag("wait_group") {
        return Ok(Op::AwaitBulkCopies { latest: d.immediate()? as usize, only_reads: d.flag("read") });
    }
    d.symbols.kernel.has_async_accesses = true;
    let rank = match d.flag("tensor") {
        true => Some(d.one_of(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)])?),
        false => None,
    };
    if rank.is_some() {
        d.flag("tile");
    }
    // A block that is launched without a cluster is a cluster of one.
    let is_load = d.one_of(&[("shared::cta", true), ("shared::cluster", true), ("global", false)])?;
    d.require(if is_load { "global" } else { "shared::cta" })?;
    d.require(if is_load { "mbarrier::complete_tx::bytes" } else { "bulk_group" })?;
    if !is_load {
        d.swap_next_operands();
    }
    let shared = d.address(Space::Shared)?;
    let global = match rank {
        Some(rank) => tensor(d, rank)?,
        None => d.address(Space::Global).and_then(|address| d.source(Type::U32).map(|()| address))?,
    };
    let barrier = is_load.then(|| d.address(Space::Shared)).transpose()?;
    if d.flag("L2::cache_hint") {
        d.source(Type::U64)?;
    }
    Ok(Op::CopyBulk(BulkCopy { shared, global, rank, barrier }))
}

/// Takes `[map, {x, y}]`.
fn tensor(d: &mut Decoder<'_, '_>, rank: usize) -> Parsed<Address> {
    let Operand::Tensor(map, offset, coordinates) = d.operand()? else {
        return Err("expected a tensor map and coordinates".into());
    };
    d.put_back(*coordinates);
    d.put_back(Operand::Address(map, offset));
    let address = d.address(Space::Generic)?;
    d.exactly(rank, |d| d.source_vector(Type::U32)).map(|()| address)
}

/// `fence.proxy`.
pub fn fence(d: &mut Decoder<'_, '_>) -> Parsed<ProxyFence> {
    d.require_target(90)?;
    if d.flag("async") {
        let space = d.choice(&[
            ("global", Space::Global),
            ("shared::cta", Space::Shared),
            ("shared::cluster", Space::Shared),
        ]);
        return Ok(ProxyFence::Async(space));
    } else if !d.flag("tensormap::generic") {
        return unknown();
    }
    d.one_of(&SCOPES)?;
    if d.one_of(&[("release", true), ("acquire", false)])? {
        return Ok(ProxyFence::ReleaseMaps);
    }
    let address = d.address(Space::Generic)?;
    map_size(d).map(|()| ProxyFence::AcquireMap(address))
}

fn map_size(d: &mut Decoder<'_, '_>) -> Parsed {
    match d.immediate()? as usize {
        TensorMap::BYTES => Ok(()),
        size => Err(format!("a tensor map does not have {size} bytes")),
    }
}

/// `tensormap` and `prefetch.tensormap`.
pub fn tensor_map(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    d.require_target(90)?;
    if d.opcode == "prefetch" {
        d.require("tensormap")?;
        let space = d.space();
        return d.address(space).map(|_| Op::Nothing);
    } else if !d.flag("cp_fenceproxy") {
        return replace(d);
    }
    ["global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"]
        .into_iter()
        .try_for_each(|modifier| d.require(modifier))?;
    d.one_of(&SCOPES)?;
    let (to, from) = (d.address(Space::Global)?, d.address(Space::Shared)?);
    map_size(d)?;
    d.implied(u32::MAX.into());
    Ok(Op::Collective(Collective::PublishMap { to, from }))
}

fn replace(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    ["replace", "tile", "b1024"].into_iter().try_for_each(|modifier| d.require(modifier))?;
    d.require_specific_target(90..=u32::MAX)?;
    let space = d.space();
    let address = d.address(space)?;
    let per_dimension = [
        ("global_dim", Field::Size as fn(usize) -> Field),
        ("global_stride", Field::Stride),
        ("box_dim", Field::BoxSize),
        ("element_stride", Field::Step),
    ];
    let enumerated = [
        ("elemtype", (Field::ElementType, 12)),
        ("interleave_layout", (Field::Interleave, 2)),
        ("swizzle_mode", (Field::Swizzle, 3)),
        ("fill_mode", (Field::Fill, 1)),
    ];
    if let Some((field, max)) = d.choice(&enumerated) {
        d.require("b32")?;
        let value = d.immediate()?;
        if value > max {
            return Err(format!("the field cannot be {value}"));
        }
        d.implied(value);
        return Ok(Op::EditMap { address, field, mask: u64::MAX });
    }
    let field = match d.choice(&per_dimension) {
        Some(field) => {
            let index = d.immediate()? as usize;
            // The first dimension has no stride.
            if index >= MAX_RANK || field(index) == Field::Stride(MAX_RANK - 1) {
                return Err(format!("the field has no dimension {index}"));
            }
            field(index)
        }
        None => d.one_of(&[("global_address", Field::Address), ("rank", Field::LastDimension)])?,
    };
    let (name, ty) = match field {
        Field::Address | Field::Stride(_) => ("b64", Type::U64),
        _ => ("b32", Type::U32),
    };
    d.require(name)?;
    d.source(ty).map(|()| Op::EditMap { address, field, mask: ty.truncate(u64::MAX) })
}
