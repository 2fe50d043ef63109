//! Places: the memory that one load, store, transfer or atomic operation touches, with its options.

use std::any::TypeId;
use std::marker::PhantomData;

use iris_ir::ir::Cause;
use iris_macros::{builtin, primitive};

use super::address::Base;
use super::lanewise::output;
use super::markers::{Local, Translatable};
use super::memory::AnyPlace;
use super::{Broadcast, Element, LoadCache, Operand, Rank, StoreCache, Tile};
use crate::reference::AnyOperand;
use crate::stage::{Data, IntoNode, Node, Staged, is_staging, record_call, staged};

/// Memory that holds a `V`, which is a scalar or a tile. Views and matrices give places; nothing is accessed until
/// one is passed to [`load`](super::load), [`store`](super::store), [`put`](super::put) and the like.
///
/// `Use` says whether its options are for reading or for writing, and `Offsets` whether it is indexed.
#[derive(Clone, Copy)]
#[must_use = "a place does nothing until it is loaded from or stored to"]
pub struct Place<V: Operand, Home = Local, Use = Plain, Offsets = usize> {
    pub(super) window: Window,
    /// The index of each lane if the place is indexed, and otherwise an unused `usize`.
    indices: Offsets,
    mask: V::Mask,
    fill: V::Element,
    marker: PhantomData<(Home, Use)>,
}

/// The part of a place that does not depend on its types.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// The view's own address, so that all its places on one peer share a translation.
    pub base: Base,
    /// The index of the first lane in the view.
    pub start: usize,
    pub stride: usize,
    /// How many rows and columns of the tile lie inside the view.
    pub rows: usize,
    pub cols: usize,
    /// For an indexed place, the bound on its indices, and whether they were of a signed type.
    pub len: usize,
    pub is_signed: bool,
    pub is_filled: bool,
    pub load_cache: LoadCache,
    pub store_cache: StoreCache,
}

#[builtin]
impl Window {
    pub fn new(base: Base, start: usize, stride: usize, rows: usize, cols: usize) -> Self {
        Self {
            base,
            start: pin(start),
            stride: pin(stride),
            rows: pin(rows),
            cols: pin(cols),
            len: 0,
            is_signed: false,
            is_filled: false,
            load_cache: LoadCache::Default,
            store_cache: StoreCache::Default,
        }
    }
}

impl Window {
    /// The fault for an index that is out of range.
    pub fn out_of_range(&self) -> Cause {
        if self.is_signed { Cause::SignedIndexOutOfRange } else { Cause::IndexOutOfRange }
    }
}

/// Turns a comptime value into an IR constant.
///
/// A twin reads a comptime value from the dummy that holds it, and host code could swap that dummy for another. So
/// every number that bounds an access is pinned where it is checked.
#[primitive]
pub(super) fn pin(value: usize) -> usize {
    staged!(|_recorder, value| value);
    value
}

impl<V: Operand, Home, Use, Offsets: Operand> Place<V, Home, Use, Offsets> {
    #[inline(never)]
    pub(super) fn erased(&self) -> AnyPlace<'_> {
        let Self { window, indices, mask, fill, .. } = self;
        AnyPlace { ty: typeid::of::<Self>(), window, indices, mask, fill }
    }
}

#[primitive]
impl<V: Operand, Home, Use, Offsets> Place<V, Home, Use, Offsets> {
    /// A place with no lane masked.
    pub(super) fn new(window: Window, indices: Offsets) -> Self {
        let mask = output!(unmasked(typeid::of::<Self>()));
        Self { window, indices, mask, fill: Data::dummy(), marker: PhantomData }
    }
}

/// Sets every lane of `mask`, or records the call of [`Place::new`] for the place of type `ty`.
#[track_caller]
fn unmasked(mask: &mut dyn AnyOperand, ty: TypeId) {
    if !is_staging() {
        return mask.set_lanes(|_| Some(1));
    }
    record_call(&|recorder, arguments| {
        let data = recorder.builder.constant(true);
        let extent = mask.erased_type().shape.map(|shape| recorder.whole(shape));
        let mask = ("mask", Staged { data, extent }.into_node(recorder));
        Node::Record(Some(ty), ["window", "indices"].into_iter().zip(arguments).chain([mask]).collect())
    });
}

#[builtin]
impl<V: Operand, Home, Use, Offsets: Operand<Element = usize>> Place<V, Home, Use, Offsets> {
    /// The same lanes with another window, and with other markers in the type.
    pub(super) fn with_window<NewHome, NewUse>(self, window: Window) -> Place<V, NewHome, NewUse, Offsets> {
        Place { window, indices: self.indices, mask: self.mask, fill: self.fill, marker: PhantomData }
    }

    /// The same place on `peer`. A rank outside the world faults.
    pub fn on(self, peer: Rank) -> Place<V, Local, Use, Offsets>
    where
        Home: Translatable,
    {
        let window = Window { base: self.window.base.on(peer), ..self.window };
        self.with_window(window)
    }

    /// Sets a [`LoadCache`] for reading the place, or a [`StoreCache`] for writing it. It never changes a result.
    pub fn cache<M: CacheModifier>(self, #[comptime] modifier: M) -> Place<V, Home, M::Use, Offsets>
    where
        Use: Allows<M::Use>,
    {
        let (load_cache, store_cache) = comptime!(modifier.for_each_use());
        let window = Window { load_cache, store_cache, ..self.window };
        self.with_window(window)
    }
}

#[builtin]
impl<T: Element, const R: usize, const C: usize, Home, Use, Offsets: Operand<Element = usize>>
    Place<Tile<T, R, C>, Home, Use, Offsets>
{
    /// Leaves out the lanes where `keep` is false or dead.
    pub fn mask(self, keep: impl Broadcast<Tile<bool, R, C>>) -> Self {
        Self { mask: self.mask & keep, ..self }
    }

    /// Reading gives `value` in the lanes that are masked or out of bounds, in place of dead lanes.
    #[doc(alias = "other")]
    pub fn fill(self, value: T) -> Place<Tile<T, R, C>, Home, Reading, Offsets>
    where
        Use: Allows<Reading>,
    {
        let window = Window { is_filled: true, ..self.window };
        Place { window, indices: self.indices, mask: self.mask, fill: value, marker: PhantomData }
    }
}

/// Marks a place with no option that is only for reading or only for writing.
#[derive(Clone, Copy, Debug)]
pub enum Plain {}

/// Marks a place with a load modifier or a fill value.
#[derive(Clone, Copy, Debug)]
pub enum Reading {}

/// Marks a place with a store modifier.
#[derive(Clone, Copy, Debug)]
pub enum Writing {}

/// Whether a place can take an option for `Use`.
#[diagnostic::on_unimplemented(message = "a place cannot have options both for reading and for writing")]
pub trait Allows<Use> {}

impl<Use> Allows<Use> for Plain {}
impl Allows<Reading> for Reading {}
impl Allows<Writing> for Writing {}

/// Whether a place can be read.
#[diagnostic::on_unimplemented(
    message = "a place with a store modifier cannot be read",
    note = "loads and the sources of transfers take a `LoadCache`"
)]
pub trait Readable {}

#[diagnostic::do_not_recommend]
impl Readable for Plain {}
#[diagnostic::do_not_recommend]
impl Readable for Reading {}

/// Whether a place can be written.
#[diagnostic::on_unimplemented(
    message = "a place with a load modifier or a fill value cannot be written",
    note = "stores and the destinations of transfers take a `StoreCache`"
)]
pub trait Writable {}

#[diagnostic::do_not_recommend]
impl Writable for Plain {}
#[diagnostic::do_not_recommend]
impl Writable for Writing {}

/// [`LoadCache`] or [`StoreCache`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a cache modifier",
    note = "use `LoadCache` or `StoreCache`"
)]
pub trait CacheModifier: Copy {
    /// [`Reading`] or [`Writing`].
    type Use;

    /// The modifier for a load and the one for a store. One of them is the default.
    #[doc(hidden)]
    fn for_each_use(self) -> (LoadCache, StoreCache);
}

impl CacheModifier for LoadCache {
    type Use = Reading;

    fn for_each_use(self) -> (LoadCache, StoreCache) {
        (self, StoreCache::Default)
    }
}

impl CacheModifier for StoreCache {
    type Use = Writing;

    fn for_each_use(self) -> (LoadCache, StoreCache) {
        (LoadCache::Default, self)
    }
}
