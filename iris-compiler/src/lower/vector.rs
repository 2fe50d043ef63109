//! Vector types, and moving lanes in and out of them.
//!
//! In the GPU lowering a vector of one lane is a scalar, and every method here takes it so. LLVM's code generator for
//! AMD can rewrite a cast of `<1 x T>` back and forth for ever.

use inkwell::types::VectorType;
use inkwell::values::VectorValue;

use super::emit::{Emitter, Ty, Val, element_of, lanes_of};
use crate::passes::Model;

impl<'c> Emitter<'c> {
    /// The CPU lowering keeps its vectors of one lane, since masked accesses take no scalars.
    fn is_scalar(&self, lanes: usize) -> bool {
        lanes == 1 && self.target.model() == Model::Threads
    }

    pub fn vector(&self, element: Ty<'c>, lanes: u32) -> Ty<'c> {
        match element {
            _ if self.is_scalar(lanes as usize) => element,
            Ty::IntType(ty) => ty.vec_type(lanes).into(),
            Ty::FloatType(ty) => ty.vec_type(lanes).into(),
            Ty::PointerType(ty) => ty.vec_type(lanes).into(),
            _ => self.unexpected("a vector of aggregates", element).get_type(),
        }
    }

    /// `element`, in as many lanes as `model` has.
    pub fn like(&self, element: Ty<'c>, model: Val<'c>) -> Ty<'c> {
        lanes_of(model.get_type()).map_or(element, |lanes| self.vector(element, lanes))
    }

    /// A vector of integers.
    pub fn const_vector(&self, element: Ty<'c>, lanes: impl IntoIterator<Item = u64>) -> Val<'c> {
        let lanes: Vec<_> = lanes.into_iter().map(|lane| self.const_int(element, lane.into())).collect();
        if self.is_scalar(lanes.len()) { lanes[0] } else { VectorType::const_vector(&lanes).into() }
    }

    /// A scalar in each of `lanes` lanes. A vector is left as it is.
    pub fn splat(&self, value: Val<'c>, lanes: u32) -> Val<'c> {
        if value.is_vector_value() {
            return value;
        }
        let first = self.insert(self.poison(self.vector(value.get_type(), lanes)), self.u32(0), value);
        self.shuffle(first, first, (0..lanes).map(|_| 0))
    }

    /// Splats the scalars among `values`, if one is a vector.
    pub fn broadcast<const N: usize>(&self, values: [Val<'c>; N]) -> [Val<'c>; N] {
        let lanes = values.iter().find_map(|value| lanes_of(value.get_type()));
        lanes.map_or(values, |lanes| values.map(|value| self.splat(value, lanes)))
    }

    /// One lane. A scalar is the same in all.
    pub fn extract(&self, vector: Val<'c>, lane: Val<'c>) -> Val<'c> {
        let (Val::VectorValue(lanes), Val::IntValue(lane)) = (vector, lane) else { return vector };
        self.built(self.builder.build_extract_element(lanes, lane, ""), element_of(vector.get_type()))
    }

    /// `vector`, with `value` in place of one lane.
    pub fn insert(&self, vector: Val<'c>, lane: Val<'c>, value: Val<'c>) -> Val<'c> {
        let Val::VectorValue(lanes) = vector else { return value };
        let Val::IntValue(lane) = lane else { return self.unexpected("a lane's number", vector.get_type()) };
        self.built(self.builder.build_insert_element(lanes, value, lane, ""), vector.get_type())
    }

    /// Picks `lanes` from `left` followed by `right`.
    pub fn shuffle(&self, left: Val<'c>, right: Val<'c>, lanes: impl IntoIterator<Item = u32>) -> Val<'c> {
        let lanes: Vec<_> = lanes.into_iter().collect();
        let ty = self.vector(element_of(left.get_type()), lanes.len() as u32);
        if left.is_vector_value() && ty.is_vector_type() {
            let mask = self.const_vector(self.int(32), lanes.into_iter().map(u64::from));
            let [left, right, mask] = [left, right, mask].map(|value| self.as_vector(value));
            return self.built(self.builder.build_shuffle_vector(left, right, mask, ""), ty);
        }
        let width = lanes_of(left.get_type()).unwrap_or(1);
        let pick = |lane| self.extract(if lane < width { left } else { right }, self.u32(lane % width));
        let place = |vector, (place, lane)| self.insert(vector, self.u32(place), pick(lane));
        (0..).zip(lanes).fold(self.poison(ty), place)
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
        let mut result_in = |lane| apply(values.map(|value| self.extract(value, self.u32(lane))));
        let first = self.splat(result_in(0), lanes);
        (1..lanes).fold(first, |vector, lane| self.insert(vector, self.u32(lane), result_in(lane)))
    }

    pub(super) fn as_vector(&self, value: Val<'c>) -> VectorValue<'c> {
        value.try_into().unwrap_or_else(|()| {
            self.reject("a scalar in place of a vector");
            self.context.bool_type().vec_type(1).get_poison()
        })
    }
}
