//! Log lines in kernels: the IR that records a line, and how the reference device writes one.

mod tile;

use std::any::type_name;
use std::fmt;
use std::panic::Location;

use iris_ir::abi::Environment;
use iris_ir::instrument::{Field, Record};
use iris_observe::kernel::{ProgramLocation, stage_kernel_line, write_kernel_line};
use iris_observe::log::{self, Level, Origin};
use tracing::level_filters::STATIC_MAX_LEVEL;

use super::{Element, Rank};
use crate::reference::Program;
use crate::stage::{AnyData, Data, Node, Source, is_staging, on_host, record_at_caller, with_recorder};

/// Whether a line at `level` is on, in the kernel that is being staged or else on the reference device.
#[inline(always)]
pub fn logs(level: Level) -> bool {
    fn variant() -> u32 {
        if is_staging() { with_recorder(|recorder| recorder.log_variant) } else { log::variant() }
    }
    level <= STATIC_MAX_LEVEL && level <= log::Variant(variant()).level()
}

/// A type whose run-time values a kernel can log.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot log a run-time `{Self}`",
    note = "numbers, `bool`, ranks, tiles and tuples of them can be logged, and so can comptime values"
)]
pub trait Loggable: Data {
    /// The type that the format string is given.
    type Shown;

    /// The value on the reference device.
    fn show(&self) -> Self::Shown;

    /// Decodes the value from a device's record, which has one field for each scalar and each tile.
    fn read(record: &mut Record<'_>) -> Self::Shown;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Loggable for T {
    type Shown = T;

    fn show(&self) -> T {
        *self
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

    fn read(record: &mut Record<'_>) -> Self {
        Self::new(usize::read(record))
    }
}

macro_rules! tuples {
    ($(($($field:tt $ty:ident)*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit)]
        #[diagnostic::do_not_recommend]
        impl<$($ty: Loggable),*> Loggable for ($($ty,)*) {
            type Shown = ($($ty::Shown,)*);

            fn show(&self) -> Self::Shown {
                ($(self.$field.show(),)*)
            }

            fn read(record: &mut Record<'_>) -> Self::Shown {
                ($($ty::read(record),)*)
            }
        }
    )*};
}
tuples!(() (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D));

/// Formats a line from a device's record.
type FormatFn = Box<dyn Fn(&mut Record<'_>, &mut dyn fmt::Write) -> fmt::Result + Send + Sync>;

/// Records a line. `values` is its run-time arguments as nested pairs, and `sources` has one source for each.
#[track_caller]
pub fn record_line<X: Loggable>(
    level: Level,
    format: &str,
    sources: &[Source],
    values: &X,
    write: impl Fn(&mut dyn fmt::Write, X::Shown) -> fmt::Result + Send + Sync + 'static,
) {
    let write: FormatFn = Box::new(move |record, out| write(out, X::read(record)));
    record_fields(level, [format, type_name::<X>()], sources, values, write);
}

#[track_caller]
fn record_fields(
    level: Level,
    [format, types]: [&str; 2],
    sources: &[Source],
    values: &dyn AnyData,
    write: FormatFn,
) {
    // Instantiations can differ in the comptime values that a line shows. Formatting it with zeros tells them apart.
    let mut identity = format!("{format:?} {types} ");
    let _ = on_host(|| write(&mut Record::default(), &mut identity));
    record_at_caller(|recorder| {
        let nodes = sources.iter().map(|source| recorder.node(source));
        let pairs = nodes.rfold(Node::Known, |rest, node| Node::Record(None, vec![("0", node), ("1", rest)]));
        let mut fields = Vec::new();
        add_fields(&values.materialize_any(&pairs, recorder), &mut fields);
        stage_kernel_line(&mut recorder.builder, level, &identity, &fields, write);
    });
}

fn add_fields(node: &Node, fields: &mut Vec<Field>) {
    match node {
        Node::Scalar(value) => fields.push(Field::Scalar(*value)),
        Node::Tile(tile) => {
            fields.push(Field::Tile {
                value: tile.data,
                shape: tile.extent.ir_shape(),
                live: tile.extent.ir_live(),
            });
        }
        Node::Record(_, parts) => parts.iter().for_each(|(_, part)| add_fields(part, fields)),
        Node::Known | Node::Parameter(_) => {}
    }
}

/// Writes a line at once, on the reference device or when the host calls a device function.
#[track_caller]
pub fn write_line(level: Level, message: fmt::Arguments<'_>) {
    let (origin, kernel, program) = Program::running().map_or((Origin::UNKNOWN, "host", [0; 3]), |program| {
        let Environment { rank, world_size, .. } = *program.environment();
        // A line does not show the world's number, so zero will do.
        (log::origin_of(0, rank as usize, world_size as usize), &*program.kernel.name, program.id)
    });
    let (file, line) = (Location::caller().file(), Location::caller().line());
    write_kernel_line(level, origin, ProgramLocation { kernel, file, line, program }, message);
}
