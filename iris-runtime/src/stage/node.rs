//! What a dummy value stands for.

use iris_compiler::ir::{Shape, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Node {
    /// Nothing but itself: the dummy is the true value, known at compile time.
    #[default]
    Known,
    /// An IR value. With a shape it is a tile, though `Value` may be the scalar that fills it.
    Leaf(Value, Option<Shape>),
    /// A tuple or a struct. A field that is not listed is `Known`.
    Record(Vec<(&'static str, Node)>),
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
    pub(crate) fn scalar(value: Value) -> Self {
        Self::Leaf(value, None)
    }

    pub fn field(&self, name: &str) -> Self {
        match self {
            Self::Record(fields) => fields.iter().find(|field| field.0 == name).map(|field| field.1.clone()),
            _ => None,
        }
        .unwrap_or_default()
    }

    /// The field at the end of `path`, which is made if it is not there.
    pub(super) fn field_mut(&mut self, path: &[&'static str]) -> &mut Self {
        let [name, rest @ ..] = path else { return self };
        if !matches!(self, Self::Record(_)) {
            *self = Self::Record(Vec::new());
        }
        let Self::Record(fields) = self else { return self };
        let position = fields.iter().position(|field| field.0 == *name).unwrap_or_else(|| {
            fields.push((name, Self::Known));
            fields.len() - 1
        });
        fields[position].1.field_mut(rest)
    }

    pub(super) fn is_known(&self) -> bool {
        match self {
            Self::Known => true,
            Self::Leaf(..) => false,
            Self::Record(fields) => fields.iter().all(|field| field.1.is_known()),
        }
    }

    /// Visits each leaf with its path, in order.
    pub(super) fn for_each_leaf(
        &mut self,
        path: &str,
        visit: &mut impl FnMut(&str, &mut Value, Option<Shape>),
    ) {
        match self {
            Self::Known => {}
            Self::Leaf(value, shape) => visit(path, value, *shape),
            Self::Record(fields) => {
                for (name, field) in fields {
                    // A tile's data goes by the tile's own name.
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

impl From<()> for Node {
    fn from((): ()) -> Self {
        Self::Known
    }
}
