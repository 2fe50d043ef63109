//! Random matrices of small whole numbers, and factors loaded from them.

use iris_compiler::ir::BinaryOp::{Add, And, Min, Mul, SaturatingSub};
use iris_compiler::ir::Scalar::{Bool, F32, I8, Ptr, U32, U64};
use iris_compiler::ir::{Access, Addressing, Axis, Comparison, Constant, Factor, Lanes, Live, LoadCache};
use iris_compiler::ir::{Op, Permutation, Scalar, Shape, Source, Type, Value};

use super::Generator;
use crate::case::{HEAP_BYTES, RANK};
use crate::interpret::from_f64;

/// The types in the stretches of a heap: the factors' own, one that is cast to it, and words.
#[derive(Clone, Copy)]
pub struct Heap(pub [Scalar; 8]);

impl Heap {
    pub fn new(element: Scalar) -> Self {
        let other = if element == F32 { I8 } else { F32 };
        Self([element, element, element, element, element, I8, other, U64])
    }

    pub fn element(self) -> Scalar {
        self.0[0]
    }

    /// The address and the size in bytes of this rank's stretch of `scalar`s.
    pub fn stretch(self, scalar: Scalar) -> (u64, u64) {
        let (before, each) = (self.0.iter().take_while(|&&it| it != scalar).count(), HEAP_BYTES / 8);
        let count = self.0[before..].iter().take_while(|&&it| it == scalar).count();
        (RANK * HEAP_BYTES + before as u64 * each, count as u64 * each)
    }
}

/// A matrix whose size the passes cannot know, and how its tiles become factors.
#[derive(Clone, Copy)]
pub struct Matrix {
    /// The factors' shape.
    shape: Shape,
    /// Whether the memory holds the transpose. The fields below describe the memory.
    is_transposed: bool,
    element: Scalar,
    base: Value,
    stride: Value,
    size: [Value; 2],
}

impl Generator {
    /// A matrix of about `size` rows and columns, for factors of this shape. It has fewer rows if the heap is too small.
    pub(super) fn matrix(&mut self, heap: Heap, shape: Shape, size: [u64; 2]) -> Matrix {
        let element = if self.random.percent(15) { self.random.pick(&heap.0[5..7]) } else { heap.element() };
        let is_transposed = self.random.percent(30);
        let [rows, cols] = if is_transposed { [size[1], size[0]] } else { size };
        let ((start, room), bytes) = (heap.stretch(element), u64::from(element.bytes()));
        let stride = if self.random.percent(90) { cols.next_multiple_of(16 / bytes) } else { cols + 1 };
        let skipped = if self.random.percent(94) { 16 * self.random.below(4) } else { bytes };
        let rows = rows.min((room - skipped) / bytes / stride.max(1));
        let mut base = self.argument("matrix", Ptr, start + skipped);
        if self.random.percent(20) {
            base = self.translate(base);
        }
        let [stride, rows, cols] = [("stride", stride), ("rows", rows), ("cols", cols)]
            .map(|(name, it)| self.argument(name, U64, it));
        Matrix { shape, is_transposed, element, base, stride, size: [rows, cols] }
    }

    /// The memory of the factor whose first lane is at `corner`, cut to the matrix.
    pub(super) fn tile_of(&mut self, matrix: Matrix, mut corner: [Value; 2]) -> Access {
        let Matrix { mut shape, is_transposed, element, base, stride, size } = matrix;
        if is_transposed {
            (shape, corner) = (shape.transposed(), [corner[1], corner[0]]);
        }
        let [rows, cols] = [(0, shape.rows), (1, shape.cols)].map(|(axis, side)| {
            let rest = self.builder.binary(SaturatingSub, size[axis], corner[axis]);
            self.with_number(Min, rest, side)
        });
        let above = self.builder.binary(Mul, corner[0], stride);
        let index = self.builder.binary(Add, above, corner[1]);
        let base = self.builder.value(Op::Offset { address: base, element, index }, Ptr);
        let live = Live { rows, cols, mask: self.builder.constant(true) };
        Access { element, base, lanes: Some(Lanes { shape, addressing: Addressing::Rows { stride }, live }) }
    }

    /// Loads a factor of type `element`, which may be masked, filled, cast and transposed on the way.
    pub(super) fn factor(&mut self, matrix: Matrix, corner: [Value; 2], element: Scalar) -> Factor {
        let mut access = self.tile_of(matrix, corner);
        let Lanes { shape, live, .. } = access.lanes.as_mut().unwrap();
        let (shape, is_masked) = (*shape, self.random.percent(12));
        if is_masked {
            live.mask = self.triangle(shape, corner[0]);
        }
        let Live { mut rows, mut cols, mask } = *live;
        let tile_of = |scalar| Type { scalar, shape: Some(shape) };
        let cache =
            if self.random.percent(85) { LoadCache::Default } else { self.random.pick(LoadCache::ALL) };
        let mut tile = self.builder.value(Op::Load { access, cache }, tile_of(matrix.element));
        tile = self.builder.cast(tile, element);
        if self.random.percent(30) {
            let inside = self.builder.value(Op::Within { rows, cols }, tile_of(Bool));
            let (is_live, fill) =
                (self.builder.binary(And, inside, mask), self.random.pick(&[0.0, 0.0, 1.0]));
            let fill = self.float(element, fill);
            tile = self.builder.select(is_live, tile, fill);
            (rows, cols) = (self.number(shape.rows), self.number(shape.cols));
        } else if is_masked {
            let zero = self.float(element, 0.0);
            tile = self.builder.select(mask, tile, zero);
        }
        if matrix.is_transposed {
            (tile, rows, cols) = (self.transposed(tile, shape), cols, rows);
        }
        Factor { source: Source::Tile(tile), shape: matrix.shape, rows, cols, is_transposed: false }
    }

    /// A factor with no dead lanes.
    pub(super) fn whole_factor(&mut self, tile: Value, shape: Shape) -> Factor {
        let Live { rows, cols, .. } = self.all_lanes(shape);
        Factor { source: Source::Tile(tile), shape, rows, cols, is_transposed: false }
    }

    pub(super) fn transposed(&mut self, tile: Value, from: Shape) -> Value {
        let by = Permutation { offset: 0, row_step: 1, col_step: from.cols };
        let ty = Type { scalar: self.builder.scalar_of(tile), shape: Some(from.transposed()) };
        self.builder.value(Op::Permute { tile, from, by }, ty)
    }

    /// True where the column is at most the row plus `shift`.
    pub(super) fn triangle(&mut self, shape: Shape, shift: Value) -> Value {
        let [rows, cols] = [Axis::Rows, Axis::Cols]
            .map(|axis| self.builder.value(Op::Iota(axis), Type { scalar: U32, shape: Some(shape) }));
        let shift = self.builder.cast(shift, U32);
        let last = self.builder.binary(Add, rows, shift);
        self.builder.compare(Comparison::Le, cols, last)
    }

    pub(super) fn float(&mut self, scalar: Scalar, value: f64) -> Value {
        self.builder.constant(Constant::new(scalar, from_f64(scalar, value)))
    }

    pub(super) fn argument(&mut self, name: &str, scalar: Scalar, bits: u64) -> Value {
        self.args.push(bits);
        self.builder.param(name, scalar)
    }
}
