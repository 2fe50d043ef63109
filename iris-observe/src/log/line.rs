//! The macros that log a line.

/// Logs a line under one of Iris's modules: `line!(DEBUG, ctx, Collective, "format", arguments…)`.
///
/// The arguments are a [`Level`](crate::log::Level), a [`Source`](crate::log::Source), a [`Module`](crate::log::Module)
/// and the message. Nothing is evaluated unless someone listens at that level.
#[macro_export]
macro_rules! log_line {
    ($level:ident, $source:expr, $module:ident, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            ::core::hint::cold_path();
            $crate::static_site!($crate::log::Callsite, of_line($module, $level))
                .log($crate::log::Source::origin(&$source), ::core::format_args!($($message)+));
        }
    };
}

/// Logs a detail: `debug!(ctx, Heap, "mapped rank {peer}")`.
#[macro_export]
macro_rules! debug {
    ($($line:tt)+) => { $crate::log_line!(DEBUG, $($line)+) };
}

/// Logs a milestone of a rank, such as joining the world.
#[macro_export]
macro_rules! info {
    ($($line:tt)+) => { $crate::log_line!(INFO, $($line)+) };
}

/// Logs a problem that the job survives.
#[macro_export]
macro_rules! warn {
    ($($line:tt)+) => { $crate::log_line!(WARN, $($line)+) };
}

/// Logs a failure, such as a lack of memory or a driver error. It also marks the timeline.
#[macro_export]
macro_rules! error {
    ($($line:tt)+) => { $crate::log_line!(ERROR, $($line)+) };
}
