//! The macros for Iris's own lines.

/// `line!(LEVEL, source, Module, "format", arguments…)`. Nothing after the level is evaluated unless someone
/// listens at that level.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_line {
    ($level:ident, $source:expr, $module:ident, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            ::core::hint::cold_path();
            let origin = $crate::log::Source::origin(&$source);
            match ::core::format_args!($($message)+) {
                message => {
                    $crate::log::__private::write(
                        $crate::log::Level::$level,
                        $crate::log::Module::$module,
                        origin,
                        message,
                    );
                    $crate::log::__private::tracing::event!(
                        target: $crate::log::Module::$module.target(),
                        $crate::log::Level::$level,
                        { rank = origin.rank(), world_size = origin.world_size() },
                        "{}",
                        message
                    );
                }
            }
        }
    };
}

/// For details: `debug!(ctx, Heap, "mapped rank {peer}")`.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_debug {
    ($($line:tt)+) => { $crate::log::line!(DEBUG, $($line)+) };
}

/// For the few steps of a rank's life.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_info {
    ($($line:tt)+) => { $crate::log::line!(INFO, $($line)+) };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __iris_warning {
    ($($line:tt)+) => { $crate::log::line!(WARN, $($line)+) };
}

/// For running out of memory, and for driver errors.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_error {
    ($($line:tt)+) => { $crate::log::line!(ERROR, $($line)+) };
}
