//! What a dummy value stands for.

use std::any::TypeId;

use iris_ir::ir::{Scalar, Shape, Value};

use super::origin::{Origin, Origins};
use super::{Extent, Lanes, Recorder, refuse};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Node {
    /// Nothing but itself: the dummy is the true value, known at compile time.
    #[default]
    Known,
    /// A scalar of the IR.
    Leaf(Value),
    Tile(Box<TileNode>),
    /// A tuple or a struct. A field that is not listed is `Known`.
    Record(Vec<(&'static str, Node)>),
    /// A struct with named fields, and its type.
    Typed(TypeId, Box<Node>),
}

/// A tile with its origins spelled out, so that control flow can carry every value in it.
#[derive(Clone, Debug, PartialEq)]
pub struct TileNode {
    /// It may be the scalar that fills the tile.
    pub(super) data: Value,
    pub(super) extent: Extent,
    pub(super) origins: Vec<Origin>,
}

impl TileNode {
    /// Whether it has this type.
    pub(crate) fn is(&self, element: Scalar, shape: Shape, recorder: &Recorder) -> bool {
        recorder.builder.scalar_of(self.data) == element && self.extent.shape == shape
    }
}

/// Where a twin finds a [`Node`].
#[derive(Debug)]
pub enum Source {
    Known,
    Argument(usize),
    Register(u32),
    Field(&'static Source, &'static str),
    /// These fields, and the rest from the other source.
    Record(&'static [(&'static str, Source)], &'static Source),
}

impl Node {
    pub fn field(&self, name: &str) -> Self {
        match self {
            Self::Record(fields) => fields.iter().find(|field| field.0 == name).map(|field| field.1.clone()),
            Self::Typed(_, record) => Some(record.field(name)),
            _ => None,
        }
        .unwrap_or_default()
    }

    /// The field at the end of `path`, which is made if it is not there.
    pub(super) fn field_mut(&mut self, path: &[&'static str]) -> &mut Self {
        let [name, rest @ ..] = path else { return self };
        if !matches!(self, Self::Record(_) | Self::Typed(..)) {
            *self = Self::Record(Vec::new());
        }
        match self {
            Self::Typed(_, record) => record.field_mut(path),
            Self::Record(fields) => {
                let position = fields.iter().position(|field| field.0 == *name).unwrap_or_else(|| {
                    fields.push((name, Self::Known));
                    fields.len() - 1
                });
                fields[position].1.field_mut(rest)
            }
            other => other,
        }
    }

    /// Marks a record as a `T`.
    pub fn typed<T>(self) -> Self {
        Self::Typed(typeid::of::<T>(), Box::new(self))
    }

    /// The fields of a struct, whatever its type.
    pub(super) fn untyped(self) -> Self {
        match self {
            Self::Typed(_, record) => *record,
            other => other,
        }
    }

    /// Refuses a struct that is not a `T`.
    pub fn expect<T>(&self) {
        self.expect_id(typeid::of::<T>());
    }

    pub(super) fn expect_id(&self, expected: TypeId) {
        if matches!(self, Self::Typed(actual, _) if *actual != expected) {
            refuse_changed_type();
        }
    }

    pub(super) fn is_known(&self) -> bool {
        match self {
            Self::Known => true,
            Self::Leaf(_) | Self::Tile(_) => false,
            Self::Record(fields) => fields.iter().all(|field| field.1.is_known()),
            Self::Typed(_, record) => record.is_known(),
        }
    }

    /// Its tiles, in order.
    pub(super) fn tiles_mut(&mut self) -> Vec<&mut TileNode> {
        match self {
            Self::Known | Self::Leaf(_) => Vec::new(),
            Self::Tile(tile) => vec![tile],
            Self::Record(fields) => fields.iter_mut().flat_map(|field| field.1.tiles_mut()).collect(),
            Self::Typed(_, record) => record.tiles_mut(),
        }
    }

    /// Visits each IR value with its path, in order. With a shape it is a tile, or the scalar that fills one.
    pub(super) fn for_each_leaf(
        &mut self,
        path: &str,
        visit: &mut impl FnMut(&str, &mut Value, Option<Shape>),
    ) {
        match self {
            Self::Known => {}
            Self::Leaf(value) => visit(path, value, None),
            Self::Tile(tile) => {
                let TileNode {
                    data,
                    extent: Extent { shape, rows, cols, mask, reached, gaps, is_patterned, .. },
                    origins,
                } = &mut **tile;
                visit(path, data, Some(*shape));
                let mut part =
                    |name: &str, value: &mut Value, shape| visit(&format!("{path}.{name}"), value, shape);
                part("rows", rows, None);
                part("cols", cols, None);
                part("mask", mask, Some(*shape));
                reached.iter_mut().for_each(|count| part("reached", count, None));
                part("gaps", gaps, Some(*shape));
                part("is_patterned", is_patterned, None);
                for Origin { version, lanes, is_masked, reached_by_others, .. } in origins {
                    part("is_masked", is_masked, None);
                    reached_by_others.iter_mut().for_each(|count| part("reached_by_others", count, None));
                    part("version", version, None);
                    part("unmasked", lanes, Some(*shape));
                }
            }
            Self::Record(fields) => {
                for (name, field) in fields {
                    // A view's address goes by the view's own name.
                    let path = if *name == "data" { path.to_owned() } else { format!("{path}.{name}") };
                    field.for_each_leaf(&path, visit);
                }
            }
            Self::Typed(_, record) => record.for_each_leaf(path, visit),
        }
    }

    pub(super) fn leaves(&self) -> Vec<Value> {
        let mut leaves = Vec::new();
        self.clone().for_each_leaf("", &mut |_, value, _| leaves.push(*value));
        leaves
    }
}

/// A twin finds a value's node by names and positions. Host code in between can pair a node with a value of another
/// type, and a kernel that took a view for another would access memory outside it.
pub(crate) fn refuse_changed_type() -> ! {
    refuse(
        "a value has changed its type in host code; a kernel can call only `#[iris_fn]` functions, and cannot use \
         `Deref` on run-time values"
            .into(),
    )
}

impl Recorder {
    pub(super) fn pack(&self, Lanes { data, extent }: Lanes) -> Node {
        let Some(extent) = extent else { return Node::Leaf(data) };
        let (origins, extent) = (self.origins(extent.origins), Extent { origins: Origins::NONE, ..extent });
        Node::Tile(Box::new(TileNode { data, extent, origins }))
    }

    pub(super) fn unpack(&mut self, TileNode { data, extent, origins }: TileNode) -> Lanes {
        Extent { origins: self.list_origins(origins), ..extent }.with(data)
    }
}

/// What a primitive can give.
pub(crate) trait IntoNode {
    fn into_node(self, recorder: &Recorder) -> Node;
}

impl IntoNode for Node {
    fn into_node(self, _: &Recorder) -> Node {
        self
    }
}

impl IntoNode for () {
    fn into_node(self, _: &Recorder) -> Node {
        Node::Known
    }
}

impl IntoNode for Value {
    fn into_node(self, _: &Recorder) -> Node {
        Node::Leaf(self)
    }
}

impl IntoNode for Lanes {
    fn into_node(self, recorder: &Recorder) -> Node {
        recorder.pack(self)
    }
}
