//! Hopper's primitives for simt, which are calls into [`crate::host::simt::hopper`].

use std::mem::offset_of;

use itertools::Itertools;

use super::primitives::{FactorA, Fenced, HopperPrimitives, MapFields, Mbarrier, RegisterChange};
use super::primitives::{Progress, TensorMap, WARP, WgmmaGroup};
use super::swizzle::Major;
use crate::host::simt::Thread;
use crate::host::simt::hopper::{Operands, TensorFields};
use crate::ir::Scalar;
use crate::lower::Val;
use crate::lower::gpu::primitives::Primitives;
use crate::lower::gpu::simt::Simt;

/// Calls one of the host's functions for Hopper.
macro_rules! call {
    ($simt:ident.$name:ident($($arg:expr),*) $(-> $result:expr)?) => {
        $simt.call(offset_of!(Thread, primitives.hopper.$name), None$(.or(Some($result)))?, &[$($arg),*])
    };
}

impl<'c> Simt<'_, 'c> {
    /// Runs `body` on the address of a copy of `lanes`, and returns what that copy then holds.
    fn through_memory(&self, lanes: &[Val<'c>], body: impl FnOnce(Val<'c>)) -> Vec<Val<'c>> {
        let e = self.e;
        let array = e.alloca(e.context.f32_type().array_type(lanes.len() as u32).into());
        let places = (0..lanes.len()).map(|index| e.field(array, index * size_of::<f32>())).collect_vec();
        places.iter().zip(lanes).for_each(|(&place, &lane)| _ = e.store(place, lane, 4));
        body(array);
        places.into_iter().map(|place| e.load_scalar(Scalar::F32, place)).collect()
    }

    /// Waits for all the warp's groups but the `latest` ones.
    fn await_products(&self, latest: u32, lanes: &[Val<'c>]) -> Vec<Val<'c>> {
        let (site, [latest, count]) = (self.next_site(), [latest, lanes.len() as u32].map(|n| self.e.u32(n)));
        self.through_memory(lanes, |lanes| _ = call!(self.await_products(site, latest, lanes, count)))
    }
}

impl<'c> HopperPrimitives<'c> for Simt<'_, 'c> {
    fn shared_address(&self, pointer: Val<'c>) -> Val<'c> {
        self.e.resize(self.e.sub(self.e.address(pointer), self.e.address(self.shared())), 32)
    }

    /// Always the same, so that blocks find each other's tensor maps, and compete for them.
    fn multiprocessor(&self) -> Val<'c> {
        self.e.u32(0)
    }

    fn sync_warp(&self) {
        self.shuffle(self.e.u32(0), 0);
    }

    /// Not the first thread, which the lowering must not count on.
    fn elect(&self) -> Val<'c> {
        self.sync_warp();
        self.e.eq(self.e.urem(self.thread(), WARP), 5)
    }

    fn start_with_registers(&self, _: u32) {}

    fn change_registers(&self, _: RegisterChange) {}

    /// simt has one view of memory. Only the virtual GPU notices a missing proxy fence.
    fn fence_proxy(&self, _: Fenced) {}

    fn init(&self, barrier: Mbarrier<'c>, arrivals: u32) {
        call!(self.init(barrier.0, self.e.u32(arrivals)));
    }

    fn invalidate(&self, barrier: Mbarrier<'c>) {
        call!(self.invalidate(barrier.0));
    }

    fn arrive(&self, barrier: Mbarrier<'c>, bytes: u32, enabled: Val<'c>) {
        self.e.if_then(enabled, || _ = call!(self.arrive(barrier.0, self.e.u32(bytes))));
    }

    fn has_ended(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c> {
        self.e.ne(call!(self.has_ended(barrier.0, parity) -> self.e.int(8)), 0)
    }

    fn try_wait(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c> {
        self.e.ne(call!(self.try_wait(barrier.0, parity) -> self.e.int(8)), 0)
    }

    fn has_tensor_maps(&self) -> Val<'c> {
        self.e.bool(true)
    }

    fn write_tensor_map(&self, map: TensorMap<'c>, _: Val<'c>, fields: MapFields<'c>) {
        let e = self.e;
        let fields = [
            (offset_of!(TensorFields, base), fields.base),
            (offset_of!(TensorFields, stride), fields.stride),
            (offset_of!(TensorFields, rows), fields.rows),
            (offset_of!(TensorFields, cols), fields.cols),
            (offset_of!(TensorFields, box_rows), e.u32(fields.box_rows)),
            (offset_of!(TensorFields, box_row_bytes), e.u32(fields.box_row_bytes)),
        ];
        e.if_then(self.elect(), || {
            fields.into_iter().for_each(|(at, value)| _ = e.store(e.field(map.0, at), value, 4))
        });
        self.sync_warp();
    }

    fn acquire_tensor_map(&self, _: TensorMap<'c>) {}

    fn copy_box(&self, to: Val<'c>, map: TensorMap<'c>, [row, col]: [Val<'c>; 2], barrier: Mbarrier<'c>) {
        call!(self.copy_box(to, map.0, row, col, barrier.0));
    }

    fn copy_bulk_in(&self, to: Val<'c>, from: Val<'c>, bytes: u32, barrier: Mbarrier<'c>) {
        call!(self.copy_bulk_in(to, from, self.e.u32(bytes), barrier.0));
    }

    fn copy_bulk_out(&self, to: Val<'c>, from: Val<'c>, bytes: u32) {
        call!(self.copy_bulk_out(to, from, self.e.u32(bytes)));
    }

    fn await_bulk_out(&self, progress: Progress) {
        match progress {
            Progress::Read => call!(self.await_bulk_reads()),
            Progress::Written => call!(self.await_bulk_writes()),
        };
    }

    fn multiply(&self, group: &WgmmaGroup<'c>) -> Vec<Val<'c>> {
        let e = self.e;
        let operands = e.alloca(e.context.i64_type().array_type(size_of::<Operands>() as u32 / 8).into());
        let set = |offset, value| _ = e.store(e.field(operands, offset), value, 1);
        let flag = |offset, value| set(offset, e.stored(Scalar::Bool, e.bool(value)));
        set(0, e.const_int(e.int(8 * size_of::<Operands>() as u32), 0));
        set(offset_of!(Operands, cols), e.u32(group.cols));
        flag(offset_of!(Operands, is_bf16), group.element == Scalar::BF16);
        flag(offset_of!(Operands, a_is_transposed), group.majors[0] == Major::Mn);
        flag(offset_of!(Operands, b_is_transposed), group.majors[1] == Major::Mn);
        let unset = || vec![e.const_float(e.ty(Scalar::F32), f64::NAN); group.lanes()];
        let lanes = self.through_memory(&group.start.clone().unwrap_or_else(unset), |lanes| {
            for (index, instruction) in group.instructions.iter().enumerate() {
                match instruction.a {
                    FactorA::Shared(a) => set(offset_of!(Operands, a_descriptor), a),
                    FactorA::Registers(words) => set(offset_of!(Operands, a_fragment), e.concatenate(&words)),
                }
                set(offset_of!(Operands, b_descriptor), instruction.b);
                flag(offset_of!(Operands, a_is_shared), matches!(instruction.a, FactorA::Shared(_)));
                flag(offset_of!(Operands, overwrites), group.overwrites(index));
                let first = instruction.accumulator * group.lanes_each();
                call!(self.start_product(operands, e.field(lanes, first * size_of::<f32>())));
            }
            call!(self.commit_products());
        });
        if !group.stays_in_flight {
            return self.finish_products(&lanes);
        }
        self.await_products(1, &[]);
        lanes
    }

    fn finish_products(&self, lanes: &[Val<'c>]) -> Vec<Val<'c>> {
        self.await_products(0, lanes)
    }
}
