//! Loads, stores, atomics, fences and asynchronous copies.

use super::bulk;
use super::decode::{Decoder, unknown};
use super::float::Mode;
use super::types::{Kind, Type};
use super::{Access, AsyncCopy, Extent, Format, Mbarrier, Op, Order, Parsed, Scope, Space, Strength, Update};

pub const SCOPES: [(&str, Scope); 3] = [("cta", Scope::Block), ("gpu", Scope::Gpu), ("sys", Scope::System)];

/// The orderings: a name, whether it acquires, and whether it releases.
const RELAXED: (&str, [bool; 2]) = ("relaxed", [false, false]);
const ACQUIRE: (&str, [bool; 2]) = ("acquire", [true, false]);
const RELEASE: (&str, [bool; 2]) = ("release", [false, true]);
const ACQ_REL: (&str, [bool; 2]) = ("acq_rel", [true, true]);

/// Hints about eviction and prefetching. The ISA says that, like cache operators, they change no result.
const HINTS: [(&str, ()); 8] = [
    ("L1::evict_normal", ()),
    ("L1::evict_unchanged", ()),
    ("L1::evict_first", ()),
    ("L1::evict_last", ()),
    ("L1::no_allocate", ()),
    ("L2::64B", ()),
    ("L2::128B", ()),
    ("L2::256B", ()),
];

pub fn decode(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    let opcode = d.opcode;
    match opcode {
        "fence" if d.flag("proxy") => bulk::fence(d).map(Op::ProxyFence),
        "fence" if d.flag("mbarrier_init") => {
            // It publishes barriers to the other blocks of a cluster, and there are none.
            d.require_target(90)?;
            d.require("release")?;
            d.require("cluster").map(|()| Op::Nothing)
        }
        "ld" | "st" => load_or_store(d),
        "atom" | "red" => atomic(d),
        "fence" => {
            let semantics = d.choice(&[ACQ_REL, ("sc", ACQ_REL.1), ACQUIRE, RELEASE]);
            Ok(Op::Fence(order(semantics.unwrap_or(ACQ_REL.1), d.one_of(&SCOPES)?)))
        }
        "membar" => Ok(Op::Fence(order(ACQ_REL.1, d.one_of(&[SCOPES[0], ("gl", Scope::Gpu), SCOPES[2]])?))),
        _ => copy(d),
    }
}

fn order([acquires, releases]: [bool; 2], scope: Scope) -> Order {
    Order { acquires, releases, scope }
}

fn load_or_store(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    let (is_load, space, ty) = (d.opcode == "ld", d.space(), d.ty()?);
    let count = d.choice(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1);
    match count * ty.bytes() {
        1..=16 => {}
        32 => d.require_target(100)?,
        _ => return unknown(),
    }
    let operators: &[_] = match is_load {
        true => &[("ca", ()), ("cg", ()), ("cs", ()), ("lu", ())],
        false => &[("wb", ()), ("cg", ()), ("cs", ()), ("wt", ())],
    };
    let strength = if let Some(semantics) = d.choice(&[RELAXED, if is_load { ACQUIRE } else { RELEASE }]) {
        Strength::Strong(order(semantics, d.one_of(&SCOPES)?))
    } else if d.flag("volatile") || (is_load && d.flag("cv")) {
        // `.cv` fetches again each time, so like a relaxed load it sees a store eventually.
        Strength::Strong(order(RELAXED.1, Scope::System))
    } else {
        d.flag("weak");
        d.choice(operators);
        if is_load && space == Space::Global && d.flag("nc") { Strength::NonCoherent } else { Strength::Weak }
    };
    while d.choice(&HINTS).is_some() {}

    if is_load {
        d.exactly(count, Decoder::results)?;
    }
    let access =
        Access { address: d.address(space)?, bytes: ty.bytes(), is_signed: ty.is_signed(), strength };
    if is_load {
        Ok(Op::Load(access))
    } else {
        d.exactly(count, |d| d.source_vector(ty)).map(|()| Op::Store(access))
    }
}

fn atomic(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    let (has_result, space, ty) = (d.opcode == "atom", d.space(), d.ty()?);
    let known = [RELAXED, RELEASE, ACQUIRE, ACQ_REL];
    let semantics = d.choice(if has_result { &known } else { &known[..2] }).unwrap_or(RELAXED.1);
    let strength = Strength::Strong(order(semantics, d.choice(&SCOPES).unwrap_or(Scope::Gpu)));
    if has_result {
        d.result()?;
    }
    let access =
        Access { address: d.address(space)?, bytes: ty.bytes(), is_signed: ty.is_signed(), strength };
    d.source(ty)?;
    if has_result && d.flag("cas") {
        if ty.kind != Kind::Bits || ty.bits < 16 {
            return unknown();
        }
        d.source(ty)?;
        let exchange = move |old, expected, new| if ty.truncate(old ^ expected) == 0 { new } else { old };
        return Ok(Op::Atomic(access, Box::new(exchange)));
    }
    d.implied(0);
    Ok(Op::Atomic(access, update(d, ty, space)?))
}

fn update(d: &mut Decoder<'_, '_>, ty: Type, space: Space) -> Parsed<Update> {
    if let Some(format) = ty.format() {
        d.require("add")?;
        if matches!(format, Format::F16 | Format::Bf16) {
            d.require("noftz")?;
        }
        // The ISA: on global memory, `atom.add.f32` flushes subnormal inputs and results.
        let mode = Mode { flushes: format == Format::F32 && space != Space::Shared, ..Mode::plain(format) };
        let add = move |a, b| mode.write(mode.sum(mode.read(a), mode.read(b)));
        return Ok(match ty.kind {
            Kind::Pair(_) => Box::new(move |old, x, _| add(old, x) | add(old >> 16, x >> 16) << 16),
            _ => Box::new(move |old, x, _| add(old, x)),
        });
    }
    if ty.bits < 32 {
        return unknown();
    }
    type Operation = fn(Type, u64, u64) -> u64;
    let operations: [(_, Operation); 9] = [
        ("add", |_, old, x| old.wrapping_add(x)),
        ("and", |_, old, x| old & x),
        ("or", |_, old, x| old | x),
        ("xor", |_, old, x| old ^ x),
        ("exch", |_, _, x| x),
        ("min", |ty, old, x| if ty.rank(x) < ty.rank(old) { x } else { old }),
        ("max", |ty, old, x| if ty.rank(x) > ty.rank(old) { x } else { old }),
        ("inc", |ty, old, x| if ty.rank(old) >= ty.rank(x) { 0 } else { old + 1 }),
        ("dec", |ty, old, x| if old == 0 || ty.rank(old) > ty.rank(x) { x } else { old - 1 }),
    ];
    let operation = d.one_of(&operations)?;
    Ok(Box::new(move |old, x, _| operation(ty, old, x)))
}

/// `cp.async` and its companions.
fn copy(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    d.require("async")?;
    if d.flag("bulk") {
        return bulk::copy(d);
    } else if d.flag("commit_group") {
        return Ok(Op::CommitCopies);
    } else if d.flag("wait_group") {
        return Ok(Op::AwaitCopies(Some(d.immediate()? as usize)));
    } else if d.flag("wait_all") {
        return Ok(Op::AwaitCopies(None));
    } else if d.flag("mbarrier") {
        d.require("arrive")?;
        d.require("b64")?;
        let (increments, space) = (!d.flag("noinc"), d.space());
        return Ok(Op::Mbarrier(d.address(space)?, Mbarrier::ArriveAfterCopies { increments }));
    }
    let sizes: &[u64] = d.one_of(&[("ca", &[4, 8, 16][..]), ("cg", &[16])])?;
    d.choice(&HINTS[5..]);
    if (d.space(), d.space()) != (Space::Shared, Space::Global) {
        return unknown();
    }
    let (to, from, bytes) = (d.address(Space::Shared)?, d.address(Space::Global)?, d.immediate()?);
    if !sizes.contains(&bytes) {
        return Err(format!("it cannot copy {bytes} bytes"));
    }
    let extent = if d.is_predicate_next() {
        Extent::IgnoredIf(!d.predicate()?)
    } else if d.has_operand() {
        d.source(Type::U32).map(|()| Extent::Counted)?
    } else {
        Extent::Whole
    };
    d.symbols.kernel.has_async_accesses = true;
    Ok(Op::CopyAsync(AsyncCopy { to, from, bytes: bytes as usize, extent }))
}
