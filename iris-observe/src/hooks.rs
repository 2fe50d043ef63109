//! The hook of a launch or another entry point. It logs a line, and opens a `tracing` span and a timeline range.
//!
//! Every user's crate compiles each of its hooks. So [`hook!`](crate::hook) expands only to the test of the level, a
//! static and one call, and all the work is in functions that are compiled once, here.

use std::fmt::{self, Debug};
use std::mem::ManuallyDrop;
use std::panic::Location;

use itertools::Itertools;
use tracing::field::{debug, display};
use tracing::span::EnteredSpan;
use tracing::{Span, Value};
use tracing_core::Kind;

use crate::log::{self, Callsite, Level, Module, Origin, SiteNames, text_of};
use crate::timeline::{Annotation, Grid, Range};

/// Notes a call in the rank's history and opens its hook. Returns the guards that close both. The grid and the values
/// are evaluated only if someone listens at the level.
///
/// * `hook!(launch, LEVEL, source, "kernel", grid, "name" => value, …)`
/// * `hook!(entry Module, LEVEL, source, "operation", "name" => value, …)`
///
/// A value prints with `Debug` if it has that, and otherwise as its type's name.
#[macro_export]
macro_rules! hook {
    (launch, $level:ident, $source:expr, $name:literal, $grid:expr $(, $key:literal => $value:expr)* $(,)?) => {
        $crate::hook!(
            @ Launch, $level, $source, $name, ::core::concat!($name, "::launch"), true,
            ::core::option::Option::Some($grid) $(, $key => $value)*
        )
    };
    (entry $module:ident, $level:ident, $source:expr, $name:literal $(, $key:literal => $value:expr)* $(,)?) => {
        $crate::hook!(
            @ $module, $level, $source, $name, $name, false, ::core::option::Option::None $(, $key => $value)*
        )
    };
    (
        @ $module:ident, $level:ident, $source:expr, $name:literal, $history_name:expr, $is_launch:literal,
        $grid:expr $(, $key:literal => $value:expr)*
    ) => {(
        $crate::log::note_call($crate::log::Module::$module, &$source, &$history_name),
        if $crate::log::enabled($crate::log::Level::$level) {
            ::core::hint::cold_path();
            #[allow(unused_imports)]
            use $crate::hooks::DescribeType as _;
            $crate::hooks::Hook::open(
                $crate::static_site!($crate::hooks::Hook, new($module, $level, $name, $is_launch)),
                $crate::log::Source::origin(&$source),
                $grid,
                &[$(($key, $crate::hooks::Argument(&$value).describe())),*],
            )
        } else {
            $crate::hooks::HookGuard::OFF
        },
    )};
}

/// The constant part of one hook.
pub struct Hook {
    name: &'static str,
    span: Callsite,
    event: Callsite,
}

impl Hook {
    /// `this` is the static that will hold the result, as for [`Callsite::of_line`].
    #[track_caller]
    pub const fn new(
        this: &'static Self,
        module: Module,
        level: Level,
        (path, event_name): SiteNames,
        name: &'static str,
        is_launch: bool,
    ) -> Self {
        // The span has all the event's fields but the message.
        let (span_name, fields) = match is_launch {
            true => ("launch", &["message", "kernel", "grid", "rank", "world_size", "arguments"]),
            false => (name, &["message", "operation", "grid", "rank", "world_size", "arguments"]),
        };
        let span =
            Callsite::new(&this.span, module, level, (path, span_name), Kind::SPAN, fields.split_at(1).1);
        Self {
            name,
            span,
            event: Callsite::new(&this.event, module, level, (path, event_name), Kind::EVENT, fields),
        }
    }

    /// Reports one call to the log, the subscriber and the timeline.
    #[cold]
    #[inline(never)]
    #[track_caller]
    pub fn open(
        &'static self,
        origin: Origin,
        grid: Option<[u32; 3]>,
        arguments: &[(&'static str, &dyn Debug)],
    ) -> HookGuard {
        let (name, grid, caller) = (self.name, grid.map(Grid), Location::caller());
        let Callsite { module, metadata, .. } = &self.span;
        let list = fmt::from_fn(|f| {
            let pairs =
                arguments.iter().format_with(", ", |(key, value), put| put(&format_args!("{key}={value:?}")));
            write!(f, "{pairs}")
        });
        let suffix = fmt::from_fn(|f| grid.map_or(Ok(()), |grid| write!(f, " grid={grid:?}")));
        log::write(*metadata.level(), *module, origin, format_args!("{name}({list}){suffix}"));

        let message = format_args!("{}", metadata.name());
        let values: [&dyn Value; _] =
            [&message, &name, &grid.map(debug), &origin.rank(), &origin.world_size(), &display(&list)];
        let values = values.map(Some);
        let span = self.span.span(&values[1..]).map(Span::entered);
        self.event.event(&values);

        let annotation =
            Annotation { name: name.into(), category: module.name(), origin, grid, details: Vec::new() };
        let range = Range::begin(annotation, &[], |annotation| {
            annotation.add("op_name", format!("{}::{name}", metadata.module_path().unwrap_or_default()));
            annotation.add_location(caller);
            let texts =
                arguments.iter().map(|(key, value)| (*key, text_of(format_args!("{value:?}")))).collect_vec();
            annotation.add("shape", texts.iter().filter_map(|(_, text)| shape_of(text)).join(", "));
            texts.into_iter().for_each(|(key, text)| annotation.add(key, text));
        });
        HookGuard(Some(ManuallyDrop::new(Box::new((range, span)))))
    }
}

/// `f32[3, 4]`, for an argument that prints as buffers do: `Buffer<f32>[3, 4] at …`.
fn shape_of(argument: &str) -> Option<String> {
    let (kind, rest) = argument.split_once('<')?;
    let (element, rest) = rest.split_once(">[")?;
    let (sizes, _) = rest.split_once(']')?;
    kind.chars().all(char::is_alphanumeric).then(|| format!("{element}[{sizes}]"))
}

/// Closes a hook when dropped. It is one word, so that it stays in a register while the hook is off.
///
/// `ManuallyDrop` keeps the code that drops a range and a span out of the callers' crates.
#[must_use]
pub struct HookGuard(Option<ManuallyDrop<Box<OpenHook>>>);

type OpenHook = (Range, Option<EnteredSpan>);

impl HookGuard {
    /// The guard of a hook that nobody listens to.
    pub const OFF: Self = Self(None);
}

impl Drop for HookGuard {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn close(open: ManuallyDrop<Box<OpenHook>>) {
            drop(ManuallyDrop::into_inner(open));
        }

        if let Some(open) = self.0.take() {
            close(open);
        }
    }
}

/// A logged argument. `describe` resolves to the inherent method if `T` has `Debug`, and otherwise to [`DescribeType`].
pub struct Argument<'a, T>(pub &'a T);

impl<T: Debug> Argument<'_, T> {
    /// The value.
    pub fn describe(&self) -> &dyn Debug {
        self.0
    }
}

/// The fallback for an [`Argument`] whose type lacks `Debug`.
pub trait DescribeType: Debug + Sized {
    /// Something that prints the name of the type.
    fn describe(&self) -> &dyn Debug {
        self
    }
}

impl<T> DescribeType for Argument<'_, T> {}

impl<T> Debug for Argument<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{}>", std::any::type_name::<T>())
    }
}
