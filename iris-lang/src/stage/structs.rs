//! Checks the structs that a kernel builds from run-time values.
//!
//! Rust calls `drop` and `deref` implicitly, so the twin cannot record them. They would compute with dummies, and on
//! the reference device they could keep a view past its launch. A struct with either is therefore refused.

use std::any::{TypeId, type_name};
use std::ops::Deref;

use super::{Node, Source, record_at_caller, refuse, with_recorder};

/// Copies the struct at `source` to `register`, and tags it with the type of `value`.
#[inline(always)]
pub fn construct<T>(register: u32, source: &Source, value: T) -> T {
    fn tag(register: u32, source: &Source, ty: TypeId) {
        with_recorder(|recorder| {
            let fields =
                if let Node::Record(_, fields) = recorder.node(source) { fields } else { Vec::new() };
            recorder.set(register, Node::Record(Some(ty), fields));
        });
    }
    tag(register, source, typeid::of::<T>());
    value
}

/// Refuses the kernel if the struct at `source` is tagged with another type than that of `value`.
#[inline(never)]
pub fn expect_type<T>(source: &Source, _value: &T) {
    fn check(source: &Source, name: &str, ty: TypeId) {
        // In a method that takes `&self`, the reference shares the node of the struct itself.
        if !name.starts_with('&') {
            with_recorder(|recorder| recorder.node(source).expect_type(ty));
        }
    }
    check(source, type_name::<T>(), typeid::of::<T>());
}

/// `StructCheck(value).checked()` calls the inherent method if the type has `Deref`, and else that of [`WithoutDeref`].
pub struct StructCheck<T>(pub T);

impl<T: Deref> StructCheck<T> {
    #[track_caller]
    pub fn checked(self) -> T {
        refuse_struct("`Deref`", type_name::<T>())
    }
}

pub trait WithoutDeref<T> {
    fn checked(self) -> T;
}

impl<T> WithoutDeref<T> for StructCheck<T> {
    #[inline(always)]
    #[track_caller]
    fn checked(self) -> T {
        if const { std::mem::needs_drop::<T>() } {
            refuse_struct("`Drop`, or a field with it", type_name::<T>());
        }
        self.0
    }
}

#[track_caller]
fn refuse_struct(feature: &str, name: &str) -> ! {
    let cause =
        format!("`{name}` has {feature}, which is host code, so a kernel cannot keep run-time values in it");
    record_at_caller(|_| refuse(cause))
}
