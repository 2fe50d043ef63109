//! The IR values that a dummy stands for.

use std::any::TypeId;

use iris_ir::ir::{Shape, Value};

use super::origin::{Origin, Origins};
use super::{Extent, Recorder, Staged, refuse};

/// The IR values of one Rust value, as a tree with the same fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Node {
    /// A comptime value: the dummy is the real value.
    #[default]
    Known,
    /// A parameter of the kernel with this name, which materializing will declare.
    Parameter(String),
    Scalar(Value),
    Tile(Box<TileNode>),
    /// A tuple or a struct. A struct with named fields has its type. A field that is not listed is `Known`.
    Record(Option<TypeId>, Vec<(&'static str, Node)>),
}

/// A tile that owns its list of origins, so that branches and loops can replace the values in that list.
#[derive(Clone, Debug, PartialEq)]
pub struct TileNode {
    /// A tile, or the scalar that fills the tile.
    pub(crate) data: Value,
    pub(crate) extent: Extent,
    pub(super) origins: Vec<Origin>,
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
    pub(crate) fn field(&self, name: &str) -> Self {
        match self {
            Self::Record(_, fields) if let Some((_, field)) = fields.iter().find(|it| it.0 == name) => {
                field.clone()
            }
            Self::Parameter(path) => Self::Parameter(format!("{path}.{name}")),
            _ => Self::Known,
        }
    }

    /// The field at the end of `path`, which is created if it is missing.
    pub(super) fn field_mut(&mut self, path: &[&'static str]) -> &mut Self {
        let [name, rest @ ..] = path else { return self };
        if !matches!(self, Self::Record(..)) {
            *self = Self::Record(None, Vec::new());
        }
        let Self::Record(_, fields) = self else { unreachable!() };
        let position = fields.iter().position(|field| field.0 == *name).unwrap_or_else(|| {
            fields.push((name, Self::Known));
            fields.len() - 1
        });
        fields[position].1.field_mut(rest)
    }

    /// Refuses the kernel if this is a struct of another type.
    pub(crate) fn expect_type(&self, expected: TypeId) {
        if matches!(self, Self::Record(Some(actual), _) if *actual != expected) {
            refuse_changed_type();
        }
    }

    /// The tiles in this node, in order.
    pub(super) fn tiles_mut(&mut self) -> Vec<&mut TileNode> {
        match self {
            Self::Tile(tile) => vec![tile],
            Self::Record(_, fields) => fields.iter_mut().flat_map(|field| field.1.tiles_mut()).collect(),
            _ => Vec::new(),
        }
    }

    /// Visits each IR value in order, with its path. A value that is given a shape is a tile, or a scalar that fills
    /// one.
    pub(super) fn for_each_leaf(
        &mut self,
        path: &str,
        visit: &mut dyn FnMut(&str, &mut Value, Option<Shape>),
    ) {
        match self {
            Self::Known | Self::Parameter(_) => {}
            Self::Scalar(value) => visit(path, value, None),
            Self::Tile(tile) => {
                let Extent { shape, rows, cols, mask, reached, gaps, is_patterned, .. } = &mut tile.extent;
                visit(path, &mut tile.data, Some(*shape));
                let mut part =
                    |name: &str, value: &mut Value, shape| visit(&format!("{path}.{name}"), value, shape);
                part("rows", rows, None);
                part("cols", cols, None);
                part("mask", mask, Some(*shape));
                reached.iter_mut().for_each(|count| part("reached", count, None));
                part("gaps", gaps, Some(*shape));
                part("is_patterned", is_patterned, None);
                for Origin { version, lanes, is_masked, reached_by_others, .. } in &mut tile.origins {
                    part("is_masked", is_masked, None);
                    reached_by_others.iter_mut().for_each(|count| part("reached_by_others", count, None));
                    part("version", version, None);
                    part("unmasked", lanes, Some(*shape));
                }
            }
            Self::Record(_, fields) => {
                for (name, field) in fields {
                    // A view's address has the view's own name.
                    let path = if *name == "data" { path.to_owned() } else { format!("{path}.{name}") };
                    field.for_each_leaf(&path, visit);
                }
            }
        }
    }

    pub(super) fn leaves(&self) -> Vec<Value> {
        let mut leaves = Vec::new();
        self.clone().for_each_leaf("", &mut |_, value, _| leaves.push(*value));
        leaves
    }
}

/// Refuses a node that does not have its dummy's type. Host code between two twins can cause that, and a kernel that
/// took one view for another would access memory outside it.
pub(super) fn refuse_changed_type() -> ! {
    let cause = "a value has changed its type in host code; a kernel can call only `#[iris_fn]` functions, and cannot \
                 use `Deref` on run-time values";
    refuse(cause.into())
}

impl Recorder {
    pub(super) fn pack(&self, Staged { data, extent }: Staged) -> Node {
        let Some(extent) = extent else { return Node::Scalar(data) };
        let (origins, extent) = (self.origins(extent.origins), Extent { origins: Origins::NONE, ..extent });
        Node::Tile(Box::new(TileNode { data, extent, origins }))
    }

    pub(super) fn unpack(&mut self, node: Node) -> Staged {
        match node {
            Node::Scalar(data) => data.into(),
            Node::Tile(tile) => {
                Extent { origins: self.list_origins(tile.origins), ..tile.extent }.with(tile.data)
            }
            _ => refuse("an operand came from a host function".into()),
        }
    }
}

/// The result of a primitive.
pub(crate) trait IntoNode {
    fn into_node(self, recorder: &Recorder) -> Node;
}

impl IntoNode for () {
    fn into_node(self, _: &Recorder) -> Node {
        Node::Known
    }
}

impl IntoNode for Node {
    fn into_node(self, _: &Recorder) -> Node {
        self
    }
}

impl<T: Into<Staged>> IntoNode for T {
    fn into_node(self, recorder: &Recorder) -> Node {
        recorder.pack(self.into())
    }
}
