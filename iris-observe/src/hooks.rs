//! The hook of a launch or of another entry point: a log line, a `tracing` span and event, and a timeline range.

#![allow(missing_docs, reason = "public only for the macros' expansions")]

use std::fmt::{self, Debug, Display};
use std::panic::Location;

use tracing::span::EnteredSpan;

use super::{Level, Module, Origin, sink};
use crate::timeline::Range;

/// Notes a call in the rank's history and opens its hook, and gives the guards that close both. Nothing but the level
/// and the source is evaluated unless someone listens.
///
/// * `hook!(launch, LEVEL, source, "kernel", grid, "name" => value, …)`
/// * `hook!(entry Module, LEVEL, source, "operation", "name" => value, …)`
///
/// A value prints with `Debug` if it can, else as its type.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_hook {
    (launch, $level:ident, $source:expr, $name:literal, $grid:expr $(, $key:literal => $value:expr)* $(,)?) => {
        (
            $crate::log::__private::note($crate::log::Module::Launch, &$source, &::core::concat!($name, "::launch")),
            $crate::log::hook!(
                @open Launch, $level, $source, $name, "launch", kernel, ::core::option::Option::Some($grid),
                $($key => $value),*
            ),
        )
    };
    (entry $module:ident, $level:ident, $source:expr, $name:literal $(, $key:literal => $value:expr)* $(,)?) => {
        (
            $crate::log::__private::note($crate::log::Module::$module, &$source, &$name),
            $crate::log::hook!(
                @open $module, $level, $source, $name, $name, operation, ::core::option::Option::None,
                $($key => $value),*
            ),
        )
    };
    (
        @open $module:ident, $level:ident, $source:expr, $name:literal, $span:literal, $field:ident, $grid:expr,
        $($key:literal => $value:expr),*
    ) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            ::core::hint::cold_path();
            #[allow(unused_imports)]
            use $crate::log::__private::{ViaDebug as _, ViaTypeName as _};
            const {
                &$crate::log::__private::Site {
                    level: $crate::log::Level::$level,
                    module: $crate::log::Module::$module,
                    name: $name,
                    path: ::core::module_path!(),
                    announce: |call| {
                        let span = $crate::log::hook!(@emit span, $module, $level, $field, call, [$span,] []).entered();
                        $crate::log::hook!(@emit event, $module, $level, $field, call, [] [, $span]);
                        span
                    },
                }
            }
            .open(
                $crate::log::Source::origin(&$source),
                $grid,
                &[$(($key, (&$crate::log::__private::Describe(&$value)).describe())),*],
            )
        } else {
            $crate::log::__private::Guard::OFF
        }
    };
    (@emit $kind:ident, $module:ident, $level:ident, $field:ident, $call:ident, [$($before:tt)*] [$($after:tt)*]) => {
        $crate::log::__private::tracing::$kind!(
            target: $crate::log::Module::$module.target(),
            $crate::log::Level::$level,
            $($before)*
            $field = $call.site.name,
            grid = $call.grid.map($crate::log::__private::tracing::field::debug),
            rank = $call.origin.rank(),
            world_size = $call.origin.world_size(),
            arguments = %$call.arguments
            $($after)*
        )
    };
}

/// What is constant about a hook.
pub struct Site {
    pub level: Level,
    pub module: Module,
    pub name: &'static str,
    pub path: &'static str,
    /// Tells the application's subscriber. It is made at the hook, since `tracing` needs a static for each site.
    pub announce: fn(&Call<'_>) -> EnteredSpan,
}

/// One pass through a hook.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub site: &'static Site,
    pub origin: Origin,
    pub grid: Option<Grid>,
    pub arguments: Arguments<'a>,
}

impl Site {
    #[cold]
    #[inline(never)]
    #[track_caller]
    pub fn open(&'static self, origin: Origin, grid: Option<[u32; 3]>, arguments: &[Argument<'_>]) -> Guard {
        let call = Call { site: self, origin, grid: grid.map(Grid), arguments: Arguments(arguments) };
        sink::write(self.level, self.module, origin, format_args!("{call}"));
        let span = (self.announce)(&call);
        Guard(Some(Box::new(Open { _range: Range::of_call(&call, Location::caller()), _span: span })))
    }
}

impl Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.site.name, self.arguments)?;
        self.grid.map_or(Ok(()), |grid| write!(f, " grid={grid:?}"))
    }
}

/// Closes a hook when dropped. It is one word, so that a hook which is off leaves it in a register.
#[must_use]
pub struct Guard(Option<Box<Open>>);

struct Open {
    _range: Range,
    _span: EnteredSpan,
}

impl Guard {
    pub const OFF: Self = Self(None);
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn close(open: Box<Open>) {
            drop(open);
        }
        if let Some(open) = self.0.take() {
            close(open);
        }
    }
}

/// A grid, which prints as `4x2x1`.
#[derive(Clone, Copy)]
pub struct Grid(pub [u32; 3]);

impl Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.0;
        write!(f, "{x}x{y}x{z}")
    }
}

pub type Argument<'a> = (&'static str, Described<'a>);

pub enum Described<'a> {
    Value(&'a dyn Debug),
    Type(&'static str),
}

impl Debug for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(value) => value.fmt(f),
            Self::Type(name) => write!(f, "<{name}>"),
        }
    }
}

/// Prints as `name=value, name=value`.
#[derive(Clone, Copy)]
pub struct Arguments<'a>(pub &'a [Argument<'a>]);

impl Display for Arguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            write!(f, "{}{name}={value:?}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

/// `(&Describe(&value)).describe()` finds [`ViaDebug`] first, and [`ViaTypeName`] only after one more borrow.
pub struct Describe<'a, T>(pub &'a T);

pub trait ViaDebug<'a> {
    fn describe(&self) -> Described<'a>;
}

impl<'a, T: Debug> ViaDebug<'a> for Describe<'a, T> {
    fn describe(&self) -> Described<'a> {
        Described::Value(self.0)
    }
}

pub trait ViaTypeName<'a> {
    fn describe(&self) -> Described<'a>;
}

impl<'a, T> ViaTypeName<'a> for &Describe<'a, T> {
    fn describe(&self) -> Described<'a> {
        Described::Type(std::any::type_name::<T>())
    }
}
