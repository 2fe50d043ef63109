//! Lines that kernels log, on any device.

use std::fmt;

use iris_ir::instrument::{self, Field, Record};
use iris_ir::ir::{Builder, Location};

use super::{RecordSource, register};
use crate::log::{self, Level, Module, Origin};

/// Reads a record's fields, and writes the message.
type Formatter = Box<dyn Fn(&mut Record<'_>, &mut dyn fmt::Write) -> fmt::Result + Send + Sync>;

/// One use of a log macro in one instantiation of a kernel.
pub(super) struct KernelLine {
    level: Level,
    kernel: String,
    location: Location,
    format: Formatter,
}

impl KernelLine {
    pub fn log(&self, origin: Origin, mut record: Record<'_>) {
        let Self { level, kernel, location: Location { file, line }, format } = self;
        let mut message = String::new();
        let _ = format(&mut record, &mut message);
        let at = ProgramLocation { kernel, file, line: *line, program: record.program() };
        write_kernel_line(*level, origin, at, format_args!("{message}"));
    }
}

/// Appends the IR of a log line at the builder's location. `identity` must distinguish it from other lines there.
pub fn stage_kernel_line(
    builder: &mut Builder,
    level: Level,
    identity: &str,
    fields: &[Field],
    format: Formatter,
) {
    let (kernel, locations) = (&builder.kernel.name, &builder.kernel.locations);
    let location = &locations[builder.location.index()];
    let line = KernelLine { level, kernel: kernel.clone(), location: location.clone(), format };
    let number = register((level, kernel, &locations[0], location, identity), RecordSource::Line(line));
    instrument::append(builder, number, fields);
}

/// The kernel, source line and program that logged a line.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct ProgramLocation<'a> {
    pub kernel: &'a str,
    pub file: &'a str,
    pub line: u32,
    pub program: [u32; 3],
}

/// Logs a kernel's formatted line to Iris's own output and to the subscriber.
pub fn write_kernel_line(level: Level, origin: Origin, at: ProgramLocation<'_>, message: fmt::Arguments<'_>) {
    let ProgramLocation { kernel, file, line, program } = at;
    let program = match program {
        [x, 0, 0] => x.to_string(),
        [x, y, 0] => format!("{x},{y}"),
        [x, y, z] => format!("{x},{y},{z}"),
    };
    log::write(level, Module::Kernel, origin, format_args!("{kernel}[{program}] {file}:{line}: {message}"));
    // `tracing` needs a constant level at each site.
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
