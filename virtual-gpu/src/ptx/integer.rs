//! Arithmetic, logic and comparisons on integers and predicates.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::decode::{Decoder, Operand, compute, lanewise, unknown};
use super::types::{Kind, Type};
use super::{Op, Parsed};

/// The register that holds the carry flag. No register of the text can have this name.
const CARRY: &str = "carry flag";

pub fn decode(d: &mut Decoder<'_, '_>) -> Parsed<Op> {
    if let Some(kind) = d.choice(&[("u16x2", Kind::Unsigned), ("s16x2", Kind::Signed)]) {
        return packed(d, Type { kind, bits: 16 });
    }
    let ty = d.ty()?;
    match d.opcode {
        "min" | "max" => {
            d.signature(&[ty, ty])?;
            let extreme = extreme(d, ty, ty.bits == 32)?;
            Ok(compute(move |[a, b, ..]| extreme(a, b)))
        }
        "add" | "sub" | "addc" | "subc" => sum(d, ty),
        "mul" | "mad" => product(d, ty),
        "setp" => compare(d, ty),
        "neg" | "abs" | "not" | "cnot" | "popc" | "clz" | "brev" | "bfind" => unary(d, ty),
        "and" | "or" | "xor" | "div" | "rem" => binary(d, ty),
        "shl" | "shr" | "shf" => shift(d, ty),
        "bfe" | "bfi" | "prmt" | "lop3" => bit_field(d, ty),
        _ => unknown(),
    }
}

/// An instruction on two integers of type `half` in each register.
fn packed(d: &mut Decoder<'_, '_>, half: Type) -> Parsed<Op> {
    fn each_half(function: impl Fn(u64, u64) -> u64 + Send + Sync + 'static) -> Op {
        compute(move |[a, b, ..]| function(a, b) & 0xffff | function(a >> 16, b >> 16) << 16)
    }
    d.require_target(90)?;
    d.signature(&[Type::U32; 2])?;
    match d.opcode {
        "add" => Ok(each_half(u64::wrapping_add)),
        "min" | "max" => extreme(d, half, true).map(each_half),
        _ => unknown(),
    }
}

/// The function of a `min` or a `max`. With `.relu`, which only signed types have, a negative result becomes zero.
fn extreme(d: &mut Decoder<'_, '_>, ty: Type, allows_relu: bool) -> Parsed<impl Fn(u64, u64) -> u64 + use<>> {
    let (is_max, clamps) = (d.opcode == "max", allows_relu && ty.is_signed() && d.flag("relu"));
    if clamps {
        d.require_target(90)?;
    }
    Ok(move |a, b| {
        let chosen = if (ty.rank(a) > ty.rank(b)) == is_max { a } else { b };
        if clamps && ty.number(chosen) < 0 { 0 } else { chosen }
    })
}

fn sum(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    d.signature(&[ty, ty])?;
    let (subtracts, reads_carry, writes_carry) =
        (d.opcode.starts_with("sub"), d.opcode.ends_with('c'), d.flag("cc"));
    if !reads_carry && !writes_carry {
        return Ok(match subtracts {
            true => compute(|[a, b, ..]| a.wrapping_sub(b)),
            false => compute(|[a, b, ..]| a.wrapping_add(b)),
        });
    }
    d.symbols.declare_hidden_register(CARRY, Type::PREDICATE);
    if reads_carry {
        d.push_operand(&Operand::Name(CARRY), Type::PREDICATE)?
    } else {
        d.implied(0)
    }
    let exact = move |[a, b, carry, _]: [u64; 4]| {
        let (a, b) = (i128::from(ty.truncate(a)), i128::from(ty.truncate(b)) + i128::from(carry & 1));
        if subtracts { a - b } else { a + b }
    };
    let mut results = vec![lanewise(move |operands| exact(operands) as u64)];
    if writes_carry {
        d.push_result(CARRY)?;
        results.push(lanewise(move |operands| (exact(operands) >> ty.bits) as u64));
    }
    Ok(Op::Compute(results))
}

fn product(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    #[derive(Clone, Copy, PartialEq)]
    enum Part {
        Low,
        High,
        Wide,
    }
    let part = d.one_of(&[("lo", Part::Low), ("hi", Part::High), ("wide", Part::Wide)])?;
    if part == Part::Wide && ty.bits == 64 {
        return unknown();
    }
    d.signature(&[ty, ty])?;
    match d.opcode {
        "mad" => d.source(if part == Part::Wide { Type { bits: 2 * ty.bits, ..ty } } else { ty })?,
        _ => d.implied(0),
    }
    Ok(match part {
        Part::Low => compute(|[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c)),
        Part::Wide => compute(move |[a, b, c, _]| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c)),
        Part::High => compute(move |[a, b, c, _]| {
            ((ty.number(a).wrapping_mul(ty.number(b)) >> ty.bits) as u64).wrapping_add(c)
        }),
    })
}

fn compare(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    let unsigned = Type { kind: Kind::Unsigned, ..ty };
    let comparisons: [(_, (&[Ordering], _)); 10] = [
        ("eq", (&[Equal], ty)),
        ("ne", (&[Less, Greater], ty)),
        ("lt", (&[Less], ty)),
        ("le", (&[Less, Equal], ty)),
        ("gt", (&[Greater], ty)),
        ("ge", (&[Greater, Equal], ty)),
        ("lo", (&[Less], unsigned)),
        ("ls", (&[Less, Equal], unsigned)),
        ("hi", (&[Greater], unsigned)),
        ("hs", (&[Greater, Equal], unsigned)),
    ];
    let (holds, ty) = d.one_of(&comparisons)?;
    let [less, equal, greater] = [Less, Equal, Greater].map(|ordering| holds.contains(&ordering));
    set_predicates(d, ty, move |a, b, _| {
        let (a, b) = (ty.rank(a), ty.rank(b));
        (less & (a < b)) | (equal & (a == b)) | (greater & (a > b))
    })
}

/// Takes the operands of a `setp`. `test` gets the two values to compare, and whether it is computing the second
/// predicate. That predicate is the negation of the first, unless the type is a pair.
pub fn set_predicates(
    d: &mut Decoder<'_, '_>,
    ty: Type,
    test: impl Fn(u64, u64, bool) -> bool + Copy + Send + Sync + 'static,
) -> Parsed<Op> {
    // Each number is a truth table. Bit `2 * t + c` is the result if the test gives `t` and the third operand is `c`.
    let combination = d.choice(&[("and", 0b1000_u64), ("or", 0b1110), ("xor", 0b0110)]);
    let has_second = d.result_and_predicate()?;
    d.source(ty)?;
    d.source(ty)?;
    let is_negated = combination.is_some() && d.predicate()?;
    let table = combination.unwrap_or(0b1100);
    let function = |is_second: bool| {
        let inverts = is_second && !matches!(ty.kind, Kind::Pair(_));
        lanewise(move |[a, b, c, _]| {
            table >> (2 * u64::from(test(a, b, is_second) != inverts) + (c & 1 ^ u64::from(is_negated)))
        })
    };
    Ok(Op::Compute([false].into_iter().chain(has_second.then_some(true)).map(function).collect()))
}

fn unary(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    d.signature(&[ty])?;
    Ok(match d.opcode {
        "neg" => compute(|[a, ..]| a.wrapping_neg()),
        "abs" => compute(move |[a, ..]| (ty.extend(a) as i64).unsigned_abs()),
        "not" => compute(|[a, ..]| !a),
        "cnot" => compute(move |[a, ..]| (ty.truncate(a) == 0).into()),
        "popc" => compute(move |[a, ..]| ty.truncate(a).count_ones().into()),
        "clz" => compute(move |[a, ..]| (ty.truncate(a).leading_zeros() - (64 - ty.bits)).into()),
        "brev" => compute(move |[a, ..]| a.reverse_bits() >> (64 - ty.bits)),
        _ => {
            let as_shift = d.flag("shiftamt");
            compute(move |[a, ..]| match ty.truncate(if ty.number(a) < 0 { !a } else { a }).checked_ilog2() {
                Some(bit) if as_shift => (ty.bits - 1 - bit).into(),
                bit => bit.unwrap_or(u32::MAX).into(),
            })
        }
    })
}

fn binary(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    d.signature(&[ty, ty])?;
    // A division by zero gives an unspecified value, and does not trap.
    let unspecified = -0x2152_4111;
    Ok(match d.opcode {
        "and" => compute(|[a, b, ..]| a & b),
        "or" => compute(|[a, b, ..]| a | b),
        "xor" => compute(|[a, b, ..]| a ^ b),
        "div" => {
            compute(move |[a, b, ..]| ty.number(a).checked_div(ty.number(b)).unwrap_or(unspecified) as u64)
        }
        _ => compute(move |[a, b, ..]| ty.number(a).checked_rem(ty.number(b)).unwrap_or(unspecified) as u64),
    })
}

fn shift(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    if d.opcode == "shf" {
        let (is_left, clamps) =
            (d.one_of(&[("l", true), ("r", false)])?, d.one_of(&[("clamp", true), ("wrap", false)])?);
        d.signature(&[ty, ty, Type::U32])?;
        return Ok(compute(move |[low, high, amount, _]| {
            let (both, amount) = (high << 32 | u64::from(low as u32), amount as u32);
            let amount = if clamps { amount.min(32) } else { amount % 32 };
            if is_left { both << amount >> 32 } else { both >> amount }
        }));
    }
    d.signature(&[ty, Type::U32])?;
    // An amount past the width shifts everything out.
    Ok(match (d.opcode, ty.is_signed()) {
        ("shl", _) => compute(|[a, amount, ..]| a.unbounded_shl(amount as u32)),
        (_, true) => {
            compute(move |[a, amount, ..]| (ty.extend(a) as i64).unbounded_shr(amount as u32) as u64)
        }
        (_, false) => compute(move |[a, amount, ..]| ty.truncate(a).unbounded_shr(amount as u32)),
    })
}

fn bit_field(d: &mut Decoder<'_, '_>, ty: Type) -> Parsed<Op> {
    let ones = |count: u64| !u64::MAX.unbounded_shl(count as u8 as u32);
    Ok(match d.opcode {
        "bfe" => {
            d.signature(&[ty, Type::U32, Type::U32])?;
            compute(move |[a, start, length, _]| {
                let shifted = ty.number(a).unbounded_shr(start as u8 as u32);
                let top = (length as u8).checked_sub(1);
                let is_negative =
                    ty.is_signed() && top.is_some_and(|top| shifted.unbounded_shr(top.into()) & 1 == 1);
                if is_negative { shifted as u64 | !ones(length) } else { shifted as u64 & ones(length) }
            })
        }
        "bfi" => {
            d.signature(&[ty, ty, Type::U32, Type::U32])?;
            compute(move |[field, into, start, length]| {
                let [field, mask] = [field, ones(length)].map(|bits| bits.unbounded_shl(start as u8 as u32));
                field & mask | into & !mask
            })
        }
        "prmt" => {
            d.signature(&[ty; 3])?;
            compute(|[low, high, selectors, _]| {
                let bytes = (high << 32 | u64::from(low as u32)).to_le_bytes();
                let pick = |place: u32| {
                    let selector = selectors >> (4 * place);
                    let byte = bytes[selector as usize & 7];
                    if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
                };
                u32::from_le_bytes([0, 1, 2, 3].map(pick)).into()
            })
        }
        _ => {
            d.signature(&[ty; 3])?;
            let table = d.immediate()?;
            compute(move |[a, b, c, _]| {
                let term = |row: u64| {
                    let pick = |bit: u64, value: u64| if row & bit == 0 { !value } else { value };
                    pick(4, a) & pick(2, b) & pick(1, c)
                };
                (0..8).filter(|row| table >> row & 1 == 1).fold(0, |bits, row| bits | term(row))
            })
        }
    })
}
