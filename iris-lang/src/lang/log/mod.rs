//! Both sides of a log line in a kernel: the IR that records it, and what the reference device does.

#![allow(missing_docs)]

mod tile;

use std::any::type_name;
use std::fmt;

use iris_ir::abi::Environment;
use iris_ir::instrument::{Field, Record};
use tracing::level_filters::STATIC_MAX_LEVEL;

use crate::lang::{Element, Rank};
use crate::log::{self, Level, Origin, Place};
use crate::reference::Program;
use crate::stage::{Node, Recorder, Source, on_host, try_recorder, with_recorder};

/// Whether a line at `level` is kept, in the kernel that is being staged or else on the reference device.
#[inline(always)]
pub fn logs(level: Level) -> bool {
    fn variant() -> u32 {
        try_recorder(|recorder| recorder.log_variant).unwrap_or_else(log::variant)
    }
    level <= STATIC_MAX_LEVEL && log::kernel_logs(variant(), level)
}

#[diagnostic::on_unimplemented(
    message = "a kernel cannot log a run-time `{Self}`",
    note = "numbers, `bool`, ranks, tiles and tuples of them can be logged, and so can comptime values"
)]
pub trait Loggable {
    /// What the format string is given.
    type Shown;

    fn show(&self) -> Self::Shown;

    /// Adds the fields that [`Loggable::read`] takes.
    fn record(&self, node: Node, recorder: &mut Recorder, fields: &mut Vec<Field>);

    fn read(record: &mut Record<'_>) -> Self::Shown;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Loggable for T {
    type Shown = T;

    fn show(&self) -> T {
        *self
    }

    fn record(&self, node: Node, recorder: &mut Recorder, fields: &mut Vec<Field>) {
        fields.push(Field::Scalar(recorder.lanes_of(self, node).data));
    }

    fn read(record: &mut Record<'_>) -> T {
        T::from_raw(record.scalar(T::SCALAR))
    }
}

impl Loggable for Rank {
    type Shown = Self;

    fn show(&self) -> Self {
        *self
    }

    fn record(&self, node: Node, recorder: &mut Recorder, fields: &mut Vec<Field>) {
        fields.push(Field::Scalar(recorder.lanes_of(self, node).data));
    }

    fn read(record: &mut Record<'_>) -> Self {
        Self::new(usize::read(record))
    }
}

macro_rules! tuples {
    ($(($($field:tt $ty:ident)*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit, clippy::ptr_arg)]
        #[diagnostic::do_not_recommend]
        impl<$($ty: Loggable),*> Loggable for ($($ty,)*) {
            type Shown = ($($ty::Shown,)*);

            fn show(&self) -> Self::Shown {
                ($(self.$field.show(),)*)
            }

            fn record(&self, node: Node, recorder: &mut Recorder, fields: &mut Vec<Field>) {
                $(self.$field.record(node.field(stringify!($field)), recorder, fields);)*
            }

            fn read(record: &mut Record<'_>) -> Self::Shown {
                ($($ty::read(record),)*)
            }
        }
    )*};
}
tuples!(() (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D));

/// Records a line. `values` is its run-time arguments as nested pairs, and `sources` has one source for each.
#[track_caller]
pub fn record_line<X: Loggable>(
    level: Level,
    format: &str,
    sources: &[Source],
    values: &X,
    write: impl Fn(&mut dyn fmt::Write, X::Shown) -> fmt::Result + Send + Sync + 'static,
) {
    // The line as it reads for zeros tells it from the same line with other comptime values.
    let mut identity = format!("{format:?} {} ", type_name::<X>());
    let _ = on_host(|| write(&mut identity, X::read(&mut Record::default())));
    with_recorder(|recorder| {
        let nodes = sources.iter().map(|source| recorder.node(source));
        let node = nodes.rfold(Node::Known, |rest, node| Node::Record(vec![("0", node), ("1", rest)]));
        let mut fields = Vec::new();
        values.record(node, recorder, &mut fields);
        let format =
            Box::new(move |record: &mut Record<'_>, out: &mut dyn fmt::Write| write(out, X::read(record)));
        log::stage_kernel_line(&mut recorder.builder, level, &identity, &fields, format);
    });
}

/// Writes a line at once, on the reference device.
#[track_caller]
pub fn write_line(level: Level, message: fmt::Arguments<'_>) {
    let caller = std::panic::Location::caller();
    let (file, line) = (caller.file(), caller.line());
    match Program::running() {
        Some(program) => {
            let Environment { rank, world_size, .. } = *program.environment();
            // Lines do not name the world.
            let origin = Origin::new(0, rank as usize, world_size as usize);
            log::write_kernel_line(
                level,
                origin,
                Place { kernel: program.kernel, file, line, program: program.id },
                message,
            );
        }
        // The host called a device function.
        None => log::write_kernel_line(
            level,
            Origin::UNKNOWN,
            Place { kernel: "host", file, line, program: [0; 3] },
            message,
        ),
    }
}
