//! Matrix products. Each target adds in an order of its own, so a sum is specified only if every order is exact.

use iris_compiler::ir::{Access, Addressing, Dot, Factor, Lanes, Live, Scalar, Source, Value, ValueInfo};

use super::lane::{Known, Lane};
use super::{Interpreted, Interpreter, number};

/// Whole numbers add up exactly in any order, even in a matrix unit that truncates, while their magnitudes stay below this.
const EXACT_BELOW: f64 = (1 << 22) as f64;

impl Interpreter<'_> {
    pub(super) fn dot(&mut self, dot: &Dot) -> Interpreted<Vec<Lane>> {
        let (a, b) = (self.factor(dot.element, dot.a)?, self.factor(dot.element, dot.b)?);
        let (depth, width) = (dot.a.shape.cols as usize, dot.b.shape.cols as usize);
        let sum = |index: u32| {
            let (row, col) = (index as usize / width, index as usize % width);
            let acc = whole_number(Scalar::F32, self.lane(dot.acc, index));
            let (mut sum, mut magnitude) = (acc, acc.abs());
            for step in 0..depth {
                let product = a[row * depth + step] * b[step * width + col];
                (sum, magnitude) = (sum + product, magnitude + product.abs());
            }
            let may_be_either_zero = sum == 0.0 && acc == 0.0 && acc.is_sign_negative();
            let is_exact = magnitude < EXACT_BELOW && !may_be_either_zero;
            if is_exact { Lane::exactly((sum as f32).to_bits()) } else { Lane::unspecified(Scalar::F32) }
        };
        Ok((0..dot.shape().lanes()).map(sum).collect())
    }

    /// The factor's lanes, row by row, with zeros in those that are dead.
    fn factor(&mut self, element: Scalar, factor: Factor) -> Interpreted<Vec<f64>> {
        let (shape, [rows, cols]) = (factor.source_shape(), factor.source_extent());
        let held = match factor.source {
            Source::Tile(tile) => (0..shape.lanes()).map(|index| self.lane(tile, index)).collect(),
            Source::Shared(slot) => self.take(slot)?,
            Source::Memory { base, stride, .. } => {
                let is_true = |info: &ValueInfo| info.constant == Some(true.into());
                let mask = self.kernel.values.iter().position(is_true).ok_or("no constant `true`")?;
                let live = Live { rows, cols, mask: Value(mask as u32) };
                let lanes = Lanes { shape, addressing: Addressing::Rows { stride }, live };
                self.read_padded(Access { element, base, lanes: Some(lanes) })?.0
            }
        };
        let (rows, cols) = (self.scalar(rows)?, self.scalar(cols)?);
        let lane = |index: u32| {
            let (row, col) = (index / factor.shape.cols, index % factor.shape.cols);
            let (row, col) = if factor.is_transposed { (col, row) } else { (row, col) };
            let is_live = u64::from(row) < rows && u64::from(col) < cols;
            if is_live { whole_number(element, held[(row * shape.cols + col) as usize]) } else { 0.0 }
        };
        Ok((0..shape.lanes()).map(lane).collect())
    }
}

/// The lane's value if it is known to be a whole number, and otherwise a NaN.
fn whole_number(scalar: Scalar, lane: Lane) -> f64 {
    let value = number::to_f64(scalar, lane.bits);
    if lane.known == Known::Exactly && value.fract() == 0.0 { value } else { f64::NAN }
}
