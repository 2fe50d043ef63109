//! Records the accesses to a place as IR. `memory.rs` makes the same accesses on the reference device.

use iris_ir::ir::{self, Access, Addressing, Axis, BinaryOp, Cause, Comparison, Op, Scalar, Type, Value};

use super::memory::AnyPlace;
use super::place::Window;
use crate::reference::AnyOperand;
use crate::stage::{Extent, Node, Recorder, Stage, Staged};

/// The IR values that a [`Place`](super::Place) stands for.
#[derive(Clone, Copy)]
pub(super) struct StagedPlace {
    pub element: Scalar,
    /// The dummy window, from which only comptime options are read.
    pub options: Window,
    base: Value,
    start: Value,
    stride: Value,
    len: Value,
    edges: [Value; 2],
    indices: Staged,
    pub mask: Staged,
    fill: Option<Value>,
}

impl Stage for AnyPlace<'_> {
    type Staged = StagedPlace;

    fn stage(&self, node: &Node, recorder: &mut Recorder) -> StagedPlace {
        node.expect_type(self.ty);
        let (options @ Window { base, start, stride, len, rows, cols, .. }, window) =
            (*self.window, node.field("window"));
        let base = base.data.stage(&window.field("base").field("data"), recorder).data;
        let [start, stride, len, rows, cols] =
            [("start", start), ("stride", stride), ("len", len), ("rows", rows), ("cols", cols)]
                .map(|(name, dummy)| dummy.stage(&window.field(name), recorder).data);
        let mut stage = |name, dummy: &dyn AnyOperand| dummy.stage(&node.field(name), recorder);
        let (indices, mask) = (stage("indices", self.indices), stage("mask", self.mask));
        let fill = options.is_filled.then(|| stage("fill", self.fill).data);
        let (element, edges) = (self.fill.element(), [rows, cols]);
        StagedPlace { element, options, base, start, stride, len, edges, indices, mask, fill }
    }
}

impl StagedPlace {
    /// The address of the first lane.
    pub fn address(self, recorder: &mut Recorder) -> Value {
        recorder.offset(self.base, self.start, self.element)
    }

    /// A tile of `bool` that is live and true in the lanes to access: those that are inside the view, not masked, and
    /// live in `operand`. A lane whose index is out of range faults, and is left out.
    pub fn select(self, recorder: &mut Recorder, operand: Option<Extent>) -> Staged {
        let bounds = self.mask.extent.map(|mask| recorder.whole(mask.shape).with_edges(self.edges));
        let selected = recorder.intersect(&[self.mask.extent, bounds, operand]);
        let Some(indices) = self.indices.extent else { return Staged { extent: selected, ..self.mask } };
        // Padding among the indices is not accessed. The padding of other operands has a real index, which is checked.
        let (indices, whole) = (recorder.counted(indices), recorder.whole(indices.shape));
        let indexed = recorder.intersect(&[selected, Some(indices)]).unwrap_or(indices);
        let indexed = Extent { reached: whole.reached, gaps: whole.gaps, ..indexed }.with(self.mask.data);
        let data = recorder.builder.compare(Comparison::Ge, self.indices.data, self.len);
        let failed = Staged { data, extent: recorder.true_lanes(indexed) };
        let extent = recorder.guard(failed, self.options.out_of_range(), Some([self.indices.data, self.len]));
        Staged { data: recorder.builder.constant(true), extent }
    }

    /// Describes the access at `base` to the lanes of `extent`, or to one element. Also returns the type that it reads.
    pub fn access(self, recorder: &mut Recorder, base: Value, extent: Option<Extent>) -> (Access, Type) {
        let (element, stride) = (self.element, self.stride);
        let lanes = extent.map(|extent| {
            let addressing = match self.indices.extent {
                Some(_) => Addressing::Indexed { indices: self.indices.data },
                None if extent.shape.cols > 1 || recorder.is_constant(stride, 1) => {
                    Addressing::Rows { stride }
                }
                // The IR lays a column out as a row, but the lanes of a matrix's column are a stride apart.
                None => {
                    let builder = &mut recorder.builder;
                    let rows =
                        builder.value(Op::Iota(extent.ir_axis(Axis::Rows)), extent.ir_type(Scalar::U64));
                    Addressing::Indexed { indices: builder.binary(BinaryOp::Mul, rows, stride) }
                }
            };
            ir::Lanes { shape: extent.ir_shape(), addressing, live: extent.ir_live() }
        });
        (Access { element, base, lanes }, Type { scalar: element, shape: lanes.map(|lanes| lanes.shape) })
    }

    /// Describes the access to the lanes that [`select`](Self::select) gives. Also returns the extent of what it reads.
    pub fn selected(self, recorder: &mut Recorder, operand: Option<Extent>) -> (Access, Option<Extent>) {
        let (selection, base) = (self.select(recorder, operand), self.address(recorder));
        let extent = recorder.loaded(selection);
        (self.access(recorder, base, extent).0, extent)
    }

    /// Loads the selected lanes. The others are dead, unless the place has a fill value.
    pub fn read(self, recorder: &mut Recorder, selection: Staged) -> Staged {
        let (base, extent) = (self.address(recorder), recorder.loaded(selection));
        let (access, ty) = self.access(recorder, base, extent);
        let data = recorder.builder.value(Op::Load { access, cache: self.options.load_cache }, ty);
        let loaded = Staged { data, extent };
        self.fill.filter(|_| extent.is_some()).map_or(loaded, |fill| recorder.fill(loaded, fill))
    }

    /// Stores the lanes of `value` that are live and selected.
    pub fn write(self, recorder: &mut Recorder, value: Staged) {
        let (base, selection) = (self.address(recorder), self.select(recorder, value.extent));
        let extent = recorder.true_lanes(selection);
        let (access, _) = self.access(recorder, base, extent);
        recorder.builder.effect(Op::Store { access, value: value.data, cache: self.options.store_cache });
    }

    /// Faults if this place, the destination of a copy, has no room for a lane that the `source` selects.
    pub fn check_room(self, recorder: &mut Recorder, source: Staged) {
        let wanted = recorder.zip([source, self.mask], |recorder, [source, mask]| recorder.and(source, mask));
        let Some(wanted) = recorder.true_lanes(wanted) else { return };
        let room = recorder.whole(wanted.shape).with_edges(self.edges);
        let wanted = Extent { reached: room.reached, gaps: room.gaps, ..wanted };
        let counts @ [wanted_count, _] = [wanted, room].map(|extent| recorder.area(extent));
        let failed = if recorder.is_constant(wanted.mask, 1) {
            let both = recorder.intersect(&[Some(wanted), Some(room)]).unwrap_or(room);
            let written = recorder.area(both);
            recorder.builder.compare(Comparison::Lt, written, wanted_count).into()
        } else {
            let fits = recorder.liveness(room);
            wanted.with(recorder.not(fits))
        };
        recorder.report(failed, Cause::Overrun, Some(counts));
    }
}
