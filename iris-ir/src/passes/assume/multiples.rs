//! Which addresses and integers are known to be multiples of a power of two.

use crate::abi::WIDE_ACCESS_BYTES;
use crate::ir::{self, BinaryOp, Fact, Inst, Kernel, Op, Scalar, Value};

/// For each scalar, the greatest power of two, up to [`WIDE_ACCESS_BYTES`], that is known to divide it.
pub struct Multiples(Vec<u32>);

impl Multiples {
    /// Analyses `kernel`, with its facts.
    pub fn new(kernel: &Kernel) -> Self {
        let constants = kernel.values.iter().map(|info| info.constant.map_or(1, |it| divisor_of(it.bits)));
        let mut known = Self(constants.collect());
        for fact in &kernel.facts {
            if let Fact::MultipleOf(param, step) = *fact {
                known.0[kernel.params[param.0].index()] = step.min(WIDE_ACCESS_BYTES);
            }
        }
        // A loop's parameters and a branch's results start as multiples of everything, until a jump shows otherwise.
        let mut copies = ir::copies(&kernel.body);
        copies.retain(|&(_, to)| is_whole_number(kernel, to));
        copies.iter().for_each(|&(_, to)| known.0[to.index()] = WIDE_ACCESS_BYTES);
        loop {
            for inst in ir::instructions(&kernel.body) {
                if let Some(divisor) = known.of_result(kernel, inst) {
                    known.0[inst.results[0].index()] = divisor;
                }
            }
            let mut is_stable = true;
            for &(from, to) in &copies {
                if known.of(from) < known.of(to) {
                    (known.0[to.index()], is_stable) = (known.of(from), false);
                }
            }
            if is_stable {
                return known;
            }
        }
    }

    /// The power of two that divides `value`. It is 1 if nothing is known, as for every tile.
    pub fn of(&self, value: Value) -> u32 {
        self.0[value.index()]
    }

    fn of_result(&self, kernel: &Kernel, inst: &Inst) -> Option<u32> {
        use BinaryOp::*;
        let result = inst.results.first().filter(|&&result| is_whole_number(kernel, result))?;
        let scalar = kernel.type_of(*result).scalar;
        let divisor = match inst.op {
            Op::Binary(Add | Sub | Or | Xor | Min | Max, a, b) | Op::Select { then: a, otherwise: b, .. } => {
                self.of(a).min(self.of(b))
            }
            Op::Binary(SaturatingSub, a, b) if !scalar.is_signed() => self.of(a).min(self.of(b)),
            Op::Binary(And, a, b) => self.of(a).max(self.of(b)),
            Op::Binary(Mul, a, b) => self.of(a) * self.of(b),
            Op::Binary(Shl, a, b) => {
                let amount = kernel.constant_of(b).map_or(0, |it| it.bits as u32 % (8 * scalar.bytes()));
                self.of(a) << amount.min(WIDE_ACCESS_BYTES.ilog2())
            }
            Op::Cast(a) if is_whole_number(kernel, a) => self.of(a),
            Op::Offset { address, element, index } => self.of(address).min(self.of(index) * element.bytes()),
            // A kernel with facts may rely on the alignment of the heaps.
            Op::Translate { address, .. } if !kernel.facts.is_empty() => self.of(address),
            _ => return None,
        };
        Some(divisor.min(WIDE_ACCESS_BYTES))
    }
}

/// The greatest power of two, up to [`WIDE_ACCESS_BYTES`], that divides `number`.
pub(super) fn divisor_of(number: u128) -> u32 {
    1 << number.trailing_zeros().min(WIDE_ACCESS_BYTES.ilog2())
}

/// Whether `value` is a scalar integer or an address.
pub(super) fn is_whole_number(kernel: &Kernel, value: Value) -> bool {
    let ty = kernel.type_of(value);
    ty.shape.is_none() && (ty.scalar.is_integer() || ty.scalar == Scalar::Ptr)
}
