//! Where Rust would panic, a kernel faults.

use std::panic::Location;

use iris_ir::ir::{Cause, Comparison, Description, UnaryOp};
use iris_macros::primitive;

use super::Operand;
use super::markers::Form;
use super::operand::padding;
use crate::reference;
use crate::stage::{Computed, Lanes, end_program, is_staging, staged, with_recorder};

/// Ends the program with a fault if `failed`.
#[primitive]
#[track_caller]
pub(super) fn check(failed: bool, first: usize, second: usize, cause: Cause) {
    staged!(|recorder, failed, first, second| recorder.check(
        failed.data,
        cause.clone(),
        Some([first.data, second.data])
    ));
    if failed {
        reference::leave(cause, [first as u64, second as u64]);
    }
}

/// Ends the program with a fault if a tile of `size` lanes at `start` would begin below zero and end above it.
#[primitive]
#[track_caller]
pub(super) fn check_start(start: usize, size: usize) {
    let last_allowed = size.wrapping_neg();
    staged!(|recorder, start| if size > 1 && !recorder.cannot_be_negative(start.data) {
        let last_allowed = recorder.builder.constant(last_allowed as u64);
        let failed = recorder.builder.compare(Comparison::Gt, start.data, last_allowed);
        let distance = recorder.builder.unary(UnaryOp::Neg, start.data);
        recorder.check(failed, Cause::TileBeforeStart, Some([distance; 2]));
    });
    if start > last_allowed {
        reference::leave(Cause::TileBeforeStart, [start.wrapping_neg() as u64; 2]);
    }
}

/// Ends the program with a fault if `failed`. Unlike `assert!` it keeps two values, which the host turns into the
/// message with `description`.
#[primitive]
#[track_caller]
pub fn fault_if(failed: bool, first: u64, second: u64, description: Description) {
    let cause = Cause::Described(description);
    staged!(|recorder, failed, first, second| recorder.check(
        failed.data,
        cause.clone(),
        Some([first.data, second.data])
    ));
    if failed {
        reference::leave(cause, [first, second]);
    }
}

/// `assert!`. On a tile it checks the live lanes, and the program carries on.
#[doc(hidden)]
#[primitive]
#[track_caller]
pub fn assert<M: Operand<Element = bool>>(holds: M, message: &str) {
    let cause = || Cause::Assertion(message.into());
    staged!(|recorder, holds| {
        let data = recorder.not(holds.data);
        recorder.guard(Lanes { data, ..holds }, cause(), None);
    });
    let is_padding = padding(&holds);
    if (0..M::Mask::LANES).any(|lane| holds.lane(lane) == Some(false) && !is_padding(lane)) {
        match M::Mask::SHAPE {
            Some(_) => reference::report(cause(), [0; 2], Location::caller()),
            None => reference::leave(cause(), [0; 2]),
        }
    }
}

/// `panic!`, on the reference device.
#[doc(hidden)]
#[track_caller]
pub fn fail(message: &str) -> ! {
    reference::leave(Cause::Assertion(message.into()), [0; 2])
}

/// `panic!`, in a twin.
#[doc(hidden)]
#[track_caller]
pub fn record_failure(message: &str) {
    always_fault(Cause::Assertion(message.into()));
    end_program();
}

/// A twin computes comptime values itself, even in an arm that never runs, so there it only records the fault.
#[track_caller]
fn always_fault(cause: Cause) {
    if !is_staging() {
        reference::leave(cause, [0; 2]);
    }
    with_recorder(|recorder| recorder.always_fault(cause));
}

/// Comes before a division of scalars. Tiles check their own lanes.
#[doc(hidden)]
#[track_caller]
pub fn check_division(dividend: &impl Computed, divisor: &mut impl Computed) {
    if let Some(cause) = division_fault(dividend, divisor) {
        always_fault(cause);
        divisor.defuse();
    }
}

pub(super) fn division_fault<A: Computed, B: Computed>(dividend: &A, divisor: &B) -> Option<Cause> {
    let (dividend, divisor, width) = (dividend.bits()?, divisor.bits()?, 8 * B::ELEMENT.bytes());
    let overflows = B::ELEMENT.is_signed() && dividend == 1 << (width - 1) && divisor.count_ones() == width;
    match divisor {
        0 if B::ELEMENT.is_integer() => Some(Cause::DivisionByZero),
        _ => overflows.then_some(Cause::DivisionOverflow),
    }
}

/// Wraps the argument of `step_by`, on the reference device.
#[doc(hidden)]
#[track_caller]
pub fn check_step(step: usize) -> usize {
    if step == 0 {
        reference::leave(Cause::ZeroStep, [0; 2]);
    }
    step
}
