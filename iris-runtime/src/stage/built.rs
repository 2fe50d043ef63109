//! Checks a struct that a kernel builds from run-time values.
//!
//! Rust calls `drop` and `deref` where no call is written, so the twin cannot follow them: they would compute with
//! dummies, and on the reference device could keep a view past its launch.

use std::any::type_name;
use std::ops::Deref;

use super::{refuse, with_recorder};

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
