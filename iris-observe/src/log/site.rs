//! A place in the source that reports to the application's `tracing` subscriber.
//!
//! `tracing`'s own macros expand to hundreds of lines at each use, and again for each instance of a generic function.
//! A [`Callsite`] is only static data, and all sites share the code that dispatches.

use std::fmt;
use std::panic::Location;

use tracing::Span;
use tracing_core::callsite::DefaultCallsite;
use tracing_core::field::{FieldSet, Value};
use tracing_core::{Event, Kind, Metadata, dispatcher, identify_callsite};

use super::{Level, Module, Origin};

/// Declares a static [`Callsite`] or hook that refers to itself, and evaluates to a reference to it.
#[macro_export]
macro_rules! static_site {
    ($ty:ty, $new:ident($module:ident, $level:ident $(, $rest:expr)*)) => {{
        static THIS: $ty = <$ty>::$new(
            &THIS,
            $crate::log::Module::$module,
            $crate::log::Level::$level,
            (::core::module_path!(), ::core::concat!("event ", ::core::file!(), ":", ::core::line!())),
            $($rest),*
        );
        &THIS
    }};
}

/// The path of a callsite's Rust module, and the name of its span or event.
pub type SiteNames = (&'static str, &'static str);

/// The constant part of one span or event.
pub struct Callsite {
    pub(crate) module: Module,
    pub(crate) metadata: Metadata<'static>,
    registration: DefaultCallsite,
}

impl Callsite {
    #[track_caller]
    pub(crate) const fn new(
        this: &'static Self,
        module: Module,
        level: Level,
        (path, name): SiteNames,
        kind: Kind,
        fields: &'static [&'static str],
    ) -> Self {
        let (file, line) = (Some(Location::caller().file()), Some(Location::caller().line()));
        let fields = FieldSet::new(fields, identify_callsite!(&this.registration));
        let metadata = Metadata::new(name, module.target(), level, file, line, Some(path), fields, kind);
        Self { module, metadata, registration: DefaultCallsite::new(&this.metadata) }
    }

    /// The callsite of a log line. `this` is the static that will hold the result, because `tracing` needs a callsite
    /// and its metadata to refer to each other.
    #[track_caller]
    pub const fn of_line(this: &'static Self, module: Module, level: Level, names: SiteNames) -> Self {
        Self::new(this, module, level, names, Kind::EVENT, &["message", "rank", "world_size"])
    }

    /// Logs a line to Iris's own output and to the subscriber.
    #[cold]
    pub fn log(&'static self, origin: Origin, message: fmt::Arguments<'_>) {
        super::write(*self.metadata.level(), self.module, origin, message);
        self.event(&[Some(&message), Some(&origin.rank()), Some(&origin.world_size())]);
    }

    /// Sends an event to the subscriber, if it wants this callsite. `values` has one item for each field.
    pub(crate) fn event(&'static self, values: &[Option<&dyn Value>]) {
        if self.is_wanted() {
            Event::dispatch(&self.metadata, &self.metadata.fields().value_set_all(values));
        }
    }

    /// As [`event`](Self::event), but creates a span.
    pub(crate) fn span(&'static self, values: &[Option<&dyn Value>]) -> Option<Span> {
        self.is_wanted().then(|| Span::new(&self.metadata, &self.metadata.fields().value_set_all(values)))
    }

    fn is_wanted(&'static self) -> bool {
        let interest = self.registration.interest();
        interest.is_always()
            || interest.is_sometimes() && dispatcher::get_default(|current| current.enabled(&self.metadata))
    }
}
