//! Where Rust would panic, a kernel faults.

use std::panic::Location;

use iris_ir::ir::{Cause, Comparison, Constant, Description, Scalar, UnaryOp};
use iris_macros::primitive;

use super::Operand;
use crate::reference::{self, AnyOperand};
use crate::stage::{Computed, Staged, end_program, is_staging, record_at_caller, staged};

/// Ends the program with a fault if `failed`.
#[primitive]
pub(super) fn check(failed: bool, first: usize, second: usize, cause: Cause) {
    staged!(|recorder, failed, first, second| {
        recorder.check(failed.data, cause.clone(), Some([first.data, second.data]));
    });
    if failed {
        reference::exit_with_fault(cause, [first as u64, second as u64]);
    }
}

/// Ends the program with a fault if a tile of `size` lanes at `start` would begin below zero and end above it.
#[primitive]
pub(super) fn check_start(start: usize, size: usize) {
    let last_allowed = size.wrapping_neg();
    staged!(|recorder, start| if size > 1 && !recorder.is_non_negative(start.data) {
        let last_allowed = recorder.builder.constant(last_allowed as u64);
        let failed = recorder.builder.compare(Comparison::Gt, start.data, last_allowed);
        let distance = recorder.builder.unary(UnaryOp::Neg, start.data);
        recorder.check(failed, Cause::TileBeforeStart, Some([distance; 2]));
    });
    if start > last_allowed {
        reference::exit_with_fault(Cause::TileBeforeStart, [start.wrapping_neg() as u64; 2]);
    }
}

/// Ends the program with a fault if `failed`. Unlike `assert!` it keeps two values, which the host turns into the
/// message with `description`.
#[primitive]
pub fn fault_if(failed: bool, first: u64, second: u64, description: Description) {
    check(failed, first as usize, second as usize, Cause::Described(description));
}

/// What `assert!` expands to. On a tile it checks the live lanes, and the program continues after a fault.
#[primitive]
pub fn assert<M: Operand<Element = bool>>(holds: M, message: &str) {
    assert_lanes(&holds, message);
}

#[track_caller]
fn assert_lanes(holds: &dyn AnyOperand, message: &str) {
    let cause = || Cause::Assertion(message.into());
    staged!(|recorder, holds| {
        let data = recorder.not(holds.data);
        recorder.guard(Staged { data, ..holds }, cause(), None);
    });
    if holds.counted_lanes().contains(&Some(0)) {
        match holds.is_tile() {
            true => reference::report(cause(), [0; 2], Location::caller()),
            false => reference::exit_with_fault(cause(), [0; 2]),
        }
    }
}

/// What `panic!` expands to in the plain function.
#[track_caller]
pub fn fail(message: &str) -> ! {
    reference::exit_with_fault(Cause::Assertion(message.into()), [0; 2])
}

/// What `panic!` expands to in the twin.
#[track_caller]
pub fn record_failure(message: &str) {
    record_at_caller(|recorder| recorder.always_fault(Cause::Assertion(message.into())));
    end_program();
}

/// Faults before a division of scalars that would panic. A division of tiles checks its own lanes.
#[track_caller]
pub fn check_division(dividend: &impl Computed, divisor: &mut impl Computed) {
    check_scalar_division(dividend, divisor);
}

#[track_caller]
fn check_scalar_division(dividend: &dyn AnyOperand, divisor: &mut dyn AnyOperand) {
    let scalars = dividend.lane(0).zip(divisor.lane(0)).filter(|_| !dividend.is_tile() && !divisor.is_tile());
    let Some(cause) = scalars.and_then(|(x, y)| division_fault(divisor.element(), x, y)) else { return };
    if !is_staging() {
        reference::exit_with_fault(cause, [0; 2]);
    }
    // A twin divides comptime values itself, even in an arm that never runs. So it records the fault, and divides by
    // one.
    record_at_caller(|recorder| recorder.always_fault(cause));
    divisor.set_lane(0, Some(1));
}

/// The fault, if any, from dividing two elements with these bits.
pub(super) fn division_fault(element: Scalar, dividend: u128, divisor: u128) -> Option<Cause> {
    if !element.is_integer() {
        return None;
    }
    let ([dividend, divisor], width) =
        ([dividend, divisor].map(|bits| Constant::new(element, bits).bits), 8 * element.bytes());
    let overflows = element.is_signed() && dividend == 1 << (width - 1) && divisor.count_ones() == width;
    if divisor == 0 { Some(Cause::DivisionByZero) } else { overflows.then_some(Cause::DivisionOverflow) }
}

/// Wraps the argument of `step_by` in the plain function.
#[track_caller]
pub fn check_step(step: usize) -> usize {
    check(step == 0, 0, 0, Cause::ZeroStep);
    step
}
