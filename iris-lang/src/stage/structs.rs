//! Checks a struct that a kernel builds from run-time values, and that it keeps its type.
//!
//! Rust calls `drop` and `deref` where no call is written, so the twin cannot follow them: they would compute with
//! dummies, and on the reference device could keep a view past its launch.

use std::any::{TypeId, type_name};
use std::ops::Deref;

use super::recorder::quietly;
use super::{Node, Source, refuse, with_recorder};

/// Puts the struct at `source` in `register`, marked with the type of `value`.
pub fn construct<T>(register: u32, source: &Source, value: T) -> T {
    construct_as(register, source, typeid::of::<T>());
    value
}

fn construct_as(register: u32, source: &Source, ty: TypeId) {
    quietly(|recorder| {
        let record = recorder.node(source);
        recorder.set(register, Node::Typed(ty, Box::new(record)));
    });
}

/// Refuses a struct at `source` that has not the type of `value`.
pub fn expect_type<T>(source: &Source, _value: &T) {
    // A method that takes `&self` has the struct's node for the reference.
    if !type_name::<T>().starts_with('&') {
        expect_id(source, typeid::of::<T>());
    }
}

fn expect_id(source: &Source, ty: TypeId) {
    quietly(|recorder| recorder.node(source).expect_id(ty));
}

/// `Built(value).checked()` finds the inherent method if the type has `Deref`, and otherwise that of [`Plain`].
pub struct Built<T>(pub T);

impl<T: Deref> Built<T> {
    #[track_caller]
    pub fn checked(self) -> T {
        refuse_for("`Deref`", type_name::<T>())
    }
}

pub trait Plain<T> {
    fn checked(self) -> T;
}

impl<T> Plain<T> for Built<T> {
    #[track_caller]
    fn checked(self) -> T {
        if std::mem::needs_drop::<T>() {
            refuse_for("`Drop`, or a field with it", type_name::<T>());
        }
        self.0
    }
}

#[track_caller]
fn refuse_for(feature: &str, name: &str) -> ! {
    with_recorder(|_| ());
    refuse(format!(
        "`{name}` has {feature}, which is host code, so a kernel cannot keep run-time values in it"
    ))
}
