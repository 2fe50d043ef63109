//! The bytes in which a host value travels between ranks.
//!
//! A value becomes a tree that names its own types, and postcard writes the tree. The usual self-describing formats
//! would lose data: CBOR, MessagePack and JSON turn `Some(None)` into `None`, and RON drops the bits of a NaN.

mod compare;
mod reader;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;

pub(crate) use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Serialize};
use serde_content::{Data, Number, Value};

use reader::Reader;

type Result<T> = std::result::Result<T, Error>;

/// The bytes of `value`, unless it would arrive changed. They are for this build of the program, and not a format to store.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>> {
    let bytes = write(value)?;
    let again = write(&decode::<T>(&bytes)?)?;
    if bytes != again {
        compare::require_same::<T>(&bytes, &again)?;
    }
    Ok(bytes)
}

fn write<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    // serde always reads a flattened or tagged part in its human-readable form, so the whole value takes that form.
    let value = serde_content::Serializer::new().human_readable().serialize(value).map_err(Error::custom)?;
    let mut names = Names::default();
    let root = Node::of(value, &mut names)?;
    postcard::to_stdvec(&(names.list, root)).map_err(Error::custom)
}

/// The value that [`encode`] made `bytes` of.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (names, root) = parse(bytes)?;
    T::deserialize(Reader { node: &root, names: &names }).map_err(|error| {
        if error.to_string().starts_with("missing field") {
            Error::custom(format_args!("{error}; if it may be left out, give it `#[serde(default)]`"))
        } else {
            error
        }
    })
}

fn parse(bytes: &[u8]) -> Result<(Vec<&str>, Node)> {
    postcard::from_bytes(bytes).map_err(Error::custom)
}

/// A value in serde's data model. The name of a field or a variant is an index of [`Names`].
#[derive(Serialize, Deserialize)]
enum Node {
    Unit,
    Bool(bool),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    I128(i128),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    U128(u128),
    F32(f32),
    F64(f64),
    Char(char),
    String(String),
    Bytes(Vec<u8>),
    None,
    Some(Box<Node>),
    Seq(Vec<Node>),
    /// A sequence of `u8`, at one byte for each.
    U8Seq(Vec<u8>),
    Map(Vec<(Node, Node)>),
    Struct(Vec<Field>),
    Variant {
        name: usize,
        index: u32,
        contents: Option<Box<Node>>,
    },
}

#[derive(Serialize, Deserialize)]
struct Field {
    name: usize,
    value: Node,
    /// Whether a [`Reader`] has found that the struct means not to read it, as with `skip_deserializing`.
    #[serde(skip)]
    is_skipped: Cell<bool>,
}

/// Holds each name once, so that a list of structs does not repeat them.
#[derive(Default)]
struct Names {
    list: Vec<Cow<'static, str>>,
    indices: HashMap<Cow<'static, str>, usize>,
}

impl Names {
    fn index_of(&mut self, name: Cow<'static, str>) -> usize {
        *self.indices.entry(name).or_insert_with_key(|name| {
            self.list.push(name.clone());
            self.list.len() - 1
        })
    }
}

fn as_u8(value: &Value<'_>) -> Option<u8> {
    if let Value::Number(Number::U8(byte)) = value { Some(*byte) } else { None }
}

impl Node {
    fn of(value: Value<'_>, names: &mut Names) -> Result<Self> {
        Ok(match value {
            Value::Unit => Self::Unit,
            Value::Bool(value) => Self::Bool(value),
            Value::Number(number) => Self::of_number(number)?,
            Value::Char(value) => Self::Char(value),
            Value::String(text) => Self::String(text.into()),
            Value::Bytes(bytes) => Self::Bytes(bytes.into()),
            Value::Option(None) => Self::None,
            Value::Option(Some(value)) => Self::Some(Self::of(*value, names)?.into()),
            Value::Seq(items) if items.iter().all(|item| as_u8(item).is_some()) => {
                Self::U8Seq(items.iter().filter_map(as_u8).collect())
            }
            Value::Seq(items) | Value::Tuple(items) => {
                Self::Seq(items.into_iter().map(|item| Self::of(item, names)).collect::<Result<_>>()?)
            }
            Value::Map(entries) => {
                let entry = |(key, value)| Ok((Self::of(key, names)?, Self::of(value, names)?));
                Self::Map(entries.into_iter().map(entry).collect::<Result<_>>()?)
            }
            Value::Struct(value) => Self::of_contents(value.data, names)?.unwrap_or(Self::Unit),
            Value::Enum(value) => Self::Variant {
                name: names.index_of(value.variant),
                index: value.variant_index,
                contents: Self::of_contents(value.data, names)?.map(Box::new),
            },
        })
    }

    /// What a struct or a variant holds. A unit holds nothing.
    fn of_contents(data: Data<'_>, names: &mut Names) -> Result<Option<Self>> {
        Ok(Some(match data {
            Data::Unit => return Ok(None),
            Data::NewType { value } => Self::of(value, names)?,
            Data::Tuple { values } => Self::of(Value::Tuple(values), names)?,
            Data::Struct { fields } => {
                let field = |(name, value)| {
                    Ok(Field {
                        name: names.index_of(name),
                        value: Self::of(value, names)?,
                        is_skipped: false.into(),
                    })
                };
                Self::Struct(fields.into_iter().map(field).collect::<Result<_>>()?)
            }
        }))
    }

    fn of_number(number: Number) -> Result<Self> {
        Ok(match number {
            Number::I8(value) => Self::I8(value),
            Number::I16(value) => Self::I16(value),
            Number::I32(value) => Self::I32(value),
            Number::I64(value) => Self::I64(value),
            Number::I128(value) => Self::I128(value),
            Number::U8(value) => Self::U8(value),
            Number::U16(value) => Self::U16(value),
            Number::U32(value) => Self::U32(value),
            Number::U64(value) => Self::U64(value),
            Number::U128(value) => Self::U128(value),
            Number::F32(value) => Self::F32(value),
            Number::F64(value) => Self::F64(value),
            other => return Err(Error::custom(format_args!("{other:?} is of an unknown type of number"))),
        })
    }
}
