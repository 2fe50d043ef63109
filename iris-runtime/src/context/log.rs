//! The application's own lines.

use std::fmt::Display;

use iris_observe::log;

use super::Context;

/// Each logs a line with this rank's prefix. The message is formatted only if someone listens at its level, so
/// `format_args!` costs nothing while the level is off.
impl Context {
    /// Logs at DEBUG.
    #[inline]
    pub fn debug(&self, message: impl Display) {
        log::debug!(self, App, "{message}");
    }

    /// Logs at INFO.
    #[inline]
    pub fn info(&self, message: impl Display) {
        log::info!(self, App, "{message}");
    }

    /// Logs at WARN.
    #[inline]
    pub fn warn(&self, message: impl Display) {
        log::warn!(self, App, "{message}");
    }

    /// Logs at ERROR, and marks the timeline.
    #[inline]
    pub fn error(&self, message: impl Display) {
        log::error!(self, App, "{message}");
    }
}
