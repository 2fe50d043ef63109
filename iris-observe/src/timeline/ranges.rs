//! Opens and closes ranges, in the trace file and in the profilers.

use std::cell::RefCell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::panic::Location;

use iris_base::monotonic_ns;

use super::State;
use super::annotation::Annotation;
use super::profiler::PROFILERS;
use super::recorder::{Event, record};
use crate::log::{Origin, text_of};

/// Opens a range on a rank's timeline, and returns the [`Range`] that closes it.
///
/// The name and the values can be anything with `Display`, and are evaluated only while the timeline is on. At
/// annotation level 1, everything that this thread opens inside the range carries its keys and values.
///
/// ```
/// # fn train(ctx: &impl iris_runtime::log::Source) {
/// # use iris_runtime as iris;
/// for layer in 0..4 {
///     let _range = iris::timeline::range!(ctx, "forward", layer = layer, precision = "bf16");
///     // Launches here carry `layer` and `precision`.
/// }
/// # }
/// ```
#[macro_export]
macro_rules! range {
    ($source:expr, $name:expr $(, $key:ident = $value:expr)* $(,)?) => {
        if $crate::timeline::is_on() {
            $crate::timeline::open_range(
                $crate::log::Source::origin(&$source),
                &$name,
                &[$((::core::stringify!($key), &$value)),*],
            )
        } else {
            $crate::timeline::NO_RANGE
        }
    };
}

/// An open range. A thread's ranges nest, so dropping a range closes the innermost one, and it cannot leave its thread.
#[must_use = "the range ends when this is dropped: bind it, as in `let _range = …`"]
#[derive(Debug)]
pub struct Range {
    /// The timeline's state when the range opened. The same outputs must see it close.
    state: State,
    origin: Origin,
    /// How many of [`ATTRIBUTES`] it added.
    attributes: usize,
    thread: PhantomData<*const ()>,
}

thread_local! {
    /// The keys and values of the application's open ranges, outermost first.
    static ATTRIBUTES: RefCell<Vec<(&'static str, String)>> = const { RefCell::new(Vec::new()) };
}

/// What `range!` gives while the timeline is off.
pub const NO_RANGE: Range =
    Range { state: State::new(), origin: Origin::UNKNOWN, attributes: 0, thread: PhantomData };

/// Opens one of the application's ranges.
#[cold]
#[track_caller]
pub fn open_range(origin: Origin, name: &dyn Display, attributes: &[(&'static str, &dyn Display)]) -> Range {
    let (name, caller) = (text_of(format_args!("{name}")).into(), Location::caller());
    let annotation = Annotation { name, category: "range", origin, grid: None, details: Vec::new() };
    Range::begin(annotation, attributes, |annotation| annotation.add_location(caller))
}

impl Range {
    /// At annotation level 1, `describe` adds the range's own details, and the ranges inside it inherit `attributes`.
    pub(crate) fn begin(
        mut annotation: Annotation,
        attributes: &[(&'static str, &dyn Display)],
        describe: impl FnOnce(&mut Annotation),
    ) -> Self {
        let (state, origin) = (State::current(), annotation.origin);
        let attributes = if state.is_detailed() { attributes } else { &[] };
        if state.is_detailed() {
            describe(&mut annotation);
            // Formatted before the list is borrowed, since a value's `Display` may open a range.
            let own = Vec::from_iter(
                attributes.iter().map(|(key, value)| (*key, text_of(format_args!("{value}")))),
            );
            let _ = ATTRIBUTES.try_with(|open| {
                let mut open = open.borrow_mut();
                open.extend(own);
                for (index, (key, value)) in open.iter().enumerate() {
                    // Where ranges share a key, the innermost wins.
                    if open[index + 1..].iter().all(|(inner, _)| inner != key) {
                        annotation.add(key, value.clone());
                    }
                }
            });
        }
        if state.to_profilers() {
            PROFILERS.iter().for_each(|profiler| profiler.push(&annotation));
        }
        if state.to_file() {
            record(origin, Event::Begin { at: monotonic_ns(), annotation });
        }
        Self { state, origin, attributes: attributes.len(), thread: PhantomData }
    }

    #[cold]
    fn end(&self) {
        if self.state.to_file() {
            record(self.origin, Event::End { at: monotonic_ns() });
        }
        if self.state.to_profilers() {
            PROFILERS.iter().rev().for_each(|profiler| profiler.pop());
        }
        if self.attributes != 0 {
            let _ = ATTRIBUTES.try_with(|open| {
                let kept = open.borrow().len().saturating_sub(self.attributes);
                open.borrow_mut().truncate(kept);
            });
        }
    }
}

impl Drop for Range {
    #[inline(always)]
    fn drop(&mut self) {
        if self.state.0 != 0 {
            self.end();
        }
    }
}
