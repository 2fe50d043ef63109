//! Opens and closes ranges, for all who take them.

use std::cell::RefCell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

use super::annotation::Annotation;
use super::{DETAILED, Event, STATE, TO_FILE, TO_PROFILER, now, nvtx, record, roctx};
use crate::log::{Call, Origin, text_of};

/// Opens a range on a rank's timeline, and gives the [`Range`] that closes it.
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
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_range {
    ($source:expr, $name:expr $(, $key:ident = $value:expr)* $(,)?) => {
        if $crate::timeline::is_on() {
            $crate::timeline::Range::open(
                $crate::log::Source::origin(&$source),
                &$name,
                &[$((::core::stringify!($key), &$value)),*],
            )
        } else {
            $crate::timeline::Range::OFF
        }
    };
}

/// An open range. A thread's ranges nest, so dropping one closes the innermost, and it stays on its thread.
#[must_use = "the range ends when this is dropped: bind it, as in `let _range = …`"]
#[derive(Debug)]
pub struct Range {
    /// The timeline's state when the range opened, since that says who must see it close.
    state: u8,
    origin: Origin,
    attributes: usize,
    thread: PhantomData<*const ()>,
}

thread_local! {
    /// The keys and values of the application's open ranges, outermost first.
    static ATTRIBUTES: RefCell<Vec<(&'static str, String)>> = const { RefCell::new(Vec::new()) };
}

impl Range {
    #[doc(hidden)]
    pub const OFF: Self = Self { state: 0, origin: Origin::UNKNOWN, attributes: 0, thread: PhantomData };

    #[doc(hidden)]
    #[cold]
    #[track_caller]
    pub fn open(origin: Origin, name: &dyn Display, attributes: &[(&'static str, &dyn Display)]) -> Self {
        let state = STATE.load(Relaxed);
        let name = text_of(format_args!("{name}")).into();
        let mut annotation = Annotation { name, category: "range", origin, grid: None, details: Vec::new() };
        let attributes = if state & DETAILED == 0 { &[] } else { attributes };
        if state & DETAILED != 0 {
            let own: Vec<_> =
                attributes.iter().map(|(key, value)| (*key, text_of(format_args!("{value}")))).collect();
            let _ = ATTRIBUTES.try_with(|open| open.borrow_mut().extend(own));
            add_place(&mut annotation, Location::caller());
            add_attributes(&mut annotation);
        }
        Self::begin(state, annotation, attributes.len())
    }

    /// The range of a launch or of another entry point.
    pub(crate) fn of_call(call: &Call<'_>, caller: &Location<'_>) -> Self {
        if !super::is_on() {
            return Self::OFF;
        }
        let state = STATE.load(Relaxed);
        let Call { site, origin, grid, arguments } = *call;
        let mut annotation = Annotation {
            name: site.name.into(),
            category: site.module.name(),
            origin,
            grid,
            details: Vec::new(),
        };
        if state & DETAILED != 0 {
            annotation.add("op_name", format!("{}::{}", site.path, site.name));
            add_place(&mut annotation, caller);
            let texts: Vec<_> =
                arguments.0.iter().map(|(name, value)| (*name, text_of(format_args!("{value:?}")))).collect();
            annotation.add(
                "shape",
                texts.iter().filter_map(|(_, text)| shape_of(text)).collect::<Vec<_>>().join(", "),
            );
            texts.into_iter().for_each(|(name, text)| annotation.add(name, text));
            add_attributes(&mut annotation);
        }
        Self::begin(state, annotation, 0)
    }

    fn begin(state: u8, annotation: Annotation, attributes: usize) -> Self {
        let origin = annotation.origin;
        if state & TO_PROFILER != 0 {
            nvtx::attached().inspect(|nvtx| nvtx.push(&annotation));
            roctx::attached().inspect(|roctx| roctx.push(&annotation));
        }
        if state & TO_FILE != 0 {
            record(origin, Event::Begin { at: now(), annotation });
        }
        Self { state, origin, attributes, thread: PhantomData }
    }

    #[cold]
    fn end(&self) {
        if self.state & TO_FILE != 0 {
            record(self.origin, Event::End { at: now() });
        }
        if self.state & TO_PROFILER != 0 {
            roctx::attached().inspect(|roctx| roctx.pop());
            nvtx::attached().inspect(|nvtx| nvtx.pop());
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
        if self.state != 0 {
            self.end();
        }
    }
}

/// `f32[3, 4]`, if an argument prints as buffers do: `Buffer<f32>[3, 4] at …`.
fn shape_of(argument: &str) -> Option<String> {
    let (kind, rest) = argument.split_once('<')?;
    let (element, rest) = rest.split_once(">[")?;
    let (sizes, _) = rest.split_once(']')?;
    kind.chars().all(char::is_alphanumeric).then(|| format!("{element}[{sizes}]"))
}

fn add_place(annotation: &mut Annotation, place: &Location<'_>) {
    annotation.add("source_file", place.file().into());
    annotation.add("source_line", place.line().to_string());
}

/// Where ranges share a key, the innermost wins.
fn add_attributes(annotation: &mut Annotation) {
    let _ = ATTRIBUTES.try_with(|open| {
        let open = open.borrow();
        for (index, (key, value)) in open.iter().enumerate() {
            if !open[index + 1..].iter().any(|(inner, _)| inner == key) {
                annotation.add(key, value.clone());
            }
        }
    });
}
