//! Vector types, and moving lanes into and out of vectors.
//!
//! In the GPU lowering a vector of one lane is a scalar, and every method here accepts a scalar as one. The reason is
//! that LLVM's code generator for AMD can rewrite a cast of `<1 x T>` back and forth for ever.

use inkwell::types::VectorType;

use super::{Emitter, Ty, Val, ok, reject};
use crate::passes::Model;

/// The number of lanes of a vector type, or `None` for a scalar type.
pub fn lanes_of(ty: Ty<'_>) -> Option<u32> {
    VectorType::try_from(ty).ok().map(VectorType::get_size)
}

/// The number of lanes of a value. A scalar has one.
pub fn width_of(value: Val<'_>) -> u32 {
    lanes_of(value.get_type()).unwrap_or(1)
}

/// The type of one lane.
pub fn lane_type(ty: Ty<'_>) -> Ty<'_> {
    VectorType::try_from(ty).map_or(ty, VectorType::get_element_type)
}

impl<'c> Emitter<'c> {
    /// Whether a vector of `lanes` is a scalar. On the CPU it never is, because masked accesses need vectors.
    fn is_scalar(&self, lanes: usize) -> bool {
        lanes == 1 && self.target.model() == Model::Threads
    }

    pub fn vector(&self, element: Ty<'c>, lanes: u32) -> Ty<'c> {
        match element {
            _ if self.is_scalar(lanes as usize) => element,
            Ty::IntType(ty) => ty.vec_type(lanes).into(),
            Ty::FloatType(ty) => ty.vec_type(lanes).into(),
            Ty::PointerType(ty) => ty.vec_type(lanes).into(),
            _ => reject("a vector of aggregates"),
        }
    }

    /// The type with as many lanes of `element` as `model` has lanes.
    pub fn like(&self, element: Ty<'c>, model: Val<'c>) -> Ty<'c> {
        lanes_of(model.get_type()).map_or(element, |lanes| self.vector(element, lanes))
    }

    /// A constant vector of integers that have `bits` each.
    pub fn const_vector(&self, bits: u32, lanes: impl IntoIterator<Item: Into<u128>>) -> Val<'c> {
        let lanes: Vec<_> =
            lanes.into_iter().map(|lane| self.const_int(self.int(bits), lane.into())).collect();
        if self.is_scalar(lanes.len()) { lanes[0] } else { VectorType::const_vector(&lanes).into() }
    }

    /// Repeats a scalar in each of `lanes` lanes. A vector is returned unchanged.
    pub fn splat(&self, value: Val<'c>, lanes: u32) -> Val<'c> {
        if value.is_vector_value() {
            return value;
        }
        let first = self.insert(self.poison(self.vector(value.get_type(), lanes)), 0, value);
        self.pick(first, (0..lanes).map(|_| 0))
    }

    /// Splats the scalars among `values`, if any of them is a vector.
    pub fn broadcast<const N: usize>(&self, values: [Val<'c>; N]) -> [Val<'c>; N] {
        let lanes = values.iter().find_map(|value| lanes_of(value.get_type()));
        lanes.map_or(values, |lanes| values.map(|value| self.splat(value, lanes)))
    }

    /// One lane of `vector`. A scalar has the same value in every lane.
    pub fn lane(&self, vector: Val<'c>, lane: u32) -> Val<'c> {
        self.extract(vector, self.u32(lane))
    }

    /// All the lanes of `vector`.
    pub fn lanes(&self, vector: Val<'c>) -> Vec<Val<'c>> {
        (0..width_of(vector)).map(|lane| self.lane(vector, lane)).collect()
    }

    /// The vector of these scalars.
    pub fn gather(&self, lanes: &[Val<'c>]) -> Val<'c> {
        let unset = self.poison(self.vector(lanes[0].get_type(), lanes.len() as u32));
        lanes.iter().zip(0..).fold(unset, |vector, (&lane, place)| self.insert(vector, place, lane))
    }

    /// Like [`lane`](Self::lane), for an index that is only known at run time.
    pub fn extract(&self, vector: Val<'c>, lane: Val<'c>) -> Val<'c> {
        let Val::VectorValue(lanes) = vector else { return vector };
        ok(self.builder.build_extract_element(lanes, lane.into_int_value(), ""))
    }

    /// `vector`, with `value` in place of one lane.
    pub fn insert(&self, vector: Val<'c>, lane: u32, value: Val<'c>) -> Val<'c> {
        let Val::VectorValue(lanes) = vector else { return value };
        ok(self.builder.build_insert_element(lanes, value, self.u32(lane).into_int_value(), "")).into()
    }

    /// A vector of the given `lanes` of `vector`.
    pub fn pick(&self, vector: Val<'c>, lanes: impl IntoIterator<Item = u32>) -> Val<'c> {
        self.shuffle(vector, vector, lanes)
    }

    /// Picks `lanes` from the concatenation of `left` and `right`.
    pub fn shuffle(&self, left: Val<'c>, right: Val<'c>, lanes: impl IntoIterator<Item = u32>) -> Val<'c> {
        let lanes: Vec<_> = lanes.into_iter().collect();
        let (ty, width) = (self.vector(lane_type(left.get_type()), lanes.len() as u32), width_of(left));
        if left.is_vector_value() && ty.is_vector_type() {
            let [left, right, mask] = [left, right, self.const_vector(32, lanes)].map(Val::into_vector_value);
            return ok(self.builder.build_shuffle_vector(left, right, mask, "")).into();
        }
        let pick = |lane| self.lane(if lane < width { left } else { right }, lane % width);
        (0..).zip(lanes).fold(self.poison(ty), |vector, (place, lane)| self.insert(vector, place, pick(lane)))
    }

    /// Joins vectors end to end. Their number is a power of two.
    pub fn concatenate(&self, vectors: &[Val<'c>]) -> Val<'c> {
        if let [only] = vectors {
            return *only;
        }
        let (low, high) = vectors.split_at(vectors.len() / 2);
        let (low, high) = (self.concatenate(low), self.concatenate(high));
        self.shuffle(low, high, 0..2 * width_of(low))
    }

    /// Whether any lane is true.
    pub fn any(&self, lanes: Val<'c>) -> Val<'c> {
        (0..width_of(lanes)).fold(self.bool(false), |any, lane| self.or(any, self.lane(lanes, lane)))
    }

    /// Applies a scalar function to each lane.
    pub fn each_lane<const N: usize>(
        &self,
        values: [Val<'c>; N],
        mut apply: impl FnMut([Val<'c>; N]) -> Val<'c>,
    ) -> Val<'c> {
        let Some(lanes) = values.iter().find_map(|value| lanes_of(value.get_type())) else {
            return apply(values);
        };
        let mut result_in = |lane| apply(values.map(|value| self.lane(value, lane)));
        let first = self.splat(result_in(0), lanes);
        (1..lanes).fold(first, |vector, lane| self.insert(vector, lane, result_in(lane)))
    }
}
