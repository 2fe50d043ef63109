//! Tiles in log lines.

use std::fmt;

use iris_ir::instrument::{Record, window};
use iris_ir::ir::Shape;

use super::Loggable;
use crate::lang::{Element, Tile};
use crate::reference::AnyOperand;

/// Prints as `[1, _, 3]` or `[[1, 2], [3, 4]]`, with the format's options applied to each lane. `_` is a dead lane
/// before a live one.
pub struct ShownTile<T> {
    /// The shape of the whole tile. A 1-D tile is one row.
    shape: Shape,
    is_matrix: bool,
    /// The lanes in the tile's [`window`], which is the corner that a line shows.
    lanes: Vec<Option<T>>,
}

#[diagnostic::do_not_recommend]
impl<T: Element, const R: usize, const C: usize> Loggable for Tile<T, R, C> {
    type Shown = ShownTile<T>;

    fn show(&self) -> ShownTile<T> {
        let shape = Shape { rows: R as u32, cols: C as u32 }.laid_out();
        let Shape { rows, cols } = window(shape);
        let numbers = (0..rows).flat_map(|row| (0..cols).map(move |col| row * shape.cols + col));
        let lanes = numbers.map(|number| self.lane(number as usize).map(T::from_raw)).collect();
        ShownTile { shape, is_matrix: C > 1, lanes }
    }

    fn read(record: &mut Record<'_>) -> ShownTile<T> {
        let shape = Shape { rows: R as u32, cols: C as u32 }.laid_out();
        let lanes = record.tile(T::SCALAR, shape).into_iter().map(|bits| bits.map(T::from_raw)).collect();
        ShownTile { shape, is_matrix: C > 1, lanes }
    }
}

impl<T> ShownTile<T> {
    fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        lane: fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result,
    ) -> fmt::Result {
        let window = window(self.shape);
        let rows: Vec<_> = self.lanes.chunks(window.cols as usize).collect();
        let row = |row: &&[Option<T>], f: &mut fmt::Formatter<'_>| {
            list(f, row, self.shape.cols, Option::is_some, |value, f| match value {
                Some(value) => lane(value, f),
                None => f.write_str("_"),
            })
        };
        if self.is_matrix {
            list(f, &rows, self.shape.rows, |row| row.iter().any(Option::is_some), row)
        } else {
            row(&rows[0], f)
        }
    }
}

/// Writes `items` up to the last live one. They are the first of `total`, and `...` stands for the others.
fn list<I>(
    f: &mut fmt::Formatter<'_>,
    items: &[I],
    total: u32,
    is_live: impl Fn(&I) -> bool,
    write: impl Fn(&I, &mut fmt::Formatter<'_>) -> fmt::Result,
) -> fmt::Result {
    let shown = items.iter().rposition(is_live).map_or(0, |last| last + 1);
    f.write_str("[")?;
    for (index, item) in items[..shown].iter().enumerate() {
        f.write_str(if index == 0 { "" } else { ", " })?;
        write(item, f)?;
    }
    f.write_str(if shown == items.len() && shown < total as usize { ", ...]" } else { "]" })
}

macro_rules! formats {
    ($($format:ident)*) => {$(
        impl<T: fmt::$format> fmt::$format for ShownTile<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.write(f, fmt::$format::fmt)
            }
        }
    )*};
}
formats!(Display Debug LowerHex UpperHex Binary Octal LowerExp UpperExp);
