//! Lines that kernels log, whichever device ran them.

use std::fmt;

use iris_ir::instrument::{self, Field, Record};
use iris_ir::ir::{Builder, Location};

use super::config::Variant;
use super::ring::{Site, register};
use super::{Level, Module, Origin, sink};

/// Reads a record's fields, and writes the message.
pub type Formatter = Box<dyn Fn(&mut Record<'_>, &mut dyn fmt::Write) -> fmt::Result + Send + Sync>;

/// One use of a log macro in one instantiation of a kernel.
pub(super) struct KernelLine {
    level: Level,
    kernel: String,
    location: Location,
    format: Formatter,
}

impl KernelLine {
    pub fn log(&self, origin: Origin, mut record: Record<'_>) {
        let mut message = String::new();
        let _ = (self.format)(&mut record, &mut message);
        let place = Place {
            kernel: &self.kernel,
            file: &self.location.file,
            line: self.location.line,
            program: record.program(),
        };
        write_kernel_line(self.level, origin, place, format_args!("{message}"));
    }
}

/// Whether kernels staged as `variant` keep their lines of `level`.
pub fn kernel_logs(variant: u32, level: Level) -> bool {
    level <= Variant(variant).level()
}

/// Appends the IR of a log line at the builder's location. `identity` must tell it from other lines there.
pub fn stage_kernel_line(
    builder: &mut Builder,
    level: Level,
    identity: &str,
    fields: &[Field],
    format: Formatter,
) {
    let kernel = &builder.kernel;
    let location = kernel.locations[builder.location.index()].clone();
    let identity = (level, &kernel.name, &kernel.locations[0], location.clone(), identity);
    let site =
        register(identity, Site::Line(KernelLine { level, kernel: kernel.name.clone(), location, format }));
    instrument::append(builder, site, fields);
}

/// Where a kernel's line comes from.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub kernel: &'a str,
    pub file: &'a str,
    pub line: u32,
    pub program: [u32; 3],
}

pub fn write_kernel_line(level: Level, origin: Origin, place: Place<'_>, message: fmt::Arguments<'_>) {
    let Place { kernel, file, line, program } = place;
    let program = match program {
        [x, 0, 0] => x.to_string(),
        [x, y, 0] => format!("{x},{y}"),
        [x, y, z] => format!("{x},{y},{z}"),
    };
    sink::write(level, Module::Kernel, origin, format_args!("{kernel}[{program}] {file}:{line}: {message}"));
    macro_rules! event {
        ($($level:ident)*) => {
            match level {
                $(Level::$level => tracing::event!(
                    target: Module::Kernel.target(),
                    Level::$level,
                    { rank = origin.rank(), world_size = origin.world_size(), kernel, program, file, line },
                    "{message}"
                ),)*
            }
        };
    }
    event!(TRACE DEBUG INFO WARN ERROR);
}
