//! Reads a value back from its tree.

use std::iter;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Error, Node, Result};

/// Gives a node to a type's `Deserialize`.
#[derive(Clone, Copy)]
pub(super) struct Reader<'de> {
    pub node: &'de Node,
    pub names: &'de [&'de str],
}

impl<'de> Reader<'de> {
    fn at(self, node: &'de Node) -> Self {
        Self { node, ..self }
    }

    fn visit_seq<V: Visitor<'de>>(
        self,
        items: impl Iterator<Item = &'de Node>,
        visitor: V,
    ) -> Result<V::Value> {
        SeqDeserializer::new(items.map(|item| self.at(item))).deserialize_any(visitor)
    }

    fn visit_fields<V: Visitor<'de>>(
        self,
        fields: impl Iterator<Item = (&'de str, &'de Node)>,
        visitor: V,
    ) -> Result<V::Value> {
        MapDeserializer::new(fields.map(|(name, value)| (name, self.at(value)))).deserialize_any(visitor)
    }
}

/// A field's name as its struct reads it. With `rename_all(serialize = …)` it is written in another case.
fn as_expected<'a>(name: &'a str, expected: &[&'a str]) -> &'a str {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !matches!(byte, b'_' | b'-')).map(|byte| byte.to_ascii_lowercase())
    }

    if expected.contains(&name) {
        return name;
    }
    expected.iter().find(|other| letters(other).eq(letters(name))).unwrap_or(&name)
}

impl<'de> Deserializer<'de> for Reader<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match *self.node {
            Node::Unit => visitor.visit_unit(),
            Node::Bool(value) => visitor.visit_bool(value),
            Node::I8(value) => visitor.visit_i8(value),
            Node::I16(value) => visitor.visit_i16(value),
            Node::I32(value) => visitor.visit_i32(value),
            Node::I64(value) => visitor.visit_i64(value),
            Node::I128(value) => visitor.visit_i128(value),
            Node::U8(value) => visitor.visit_u8(value),
            Node::U16(value) => visitor.visit_u16(value),
            Node::U32(value) => visitor.visit_u32(value),
            Node::U64(value) => visitor.visit_u64(value),
            Node::U128(value) => visitor.visit_u128(value),
            Node::F32(value) => visitor.visit_f32(value),
            Node::F64(value) => visitor.visit_f64(value),
            Node::Char(value) => visitor.visit_char(value),
            Node::String(ref text) => visitor.visit_borrowed_str(text),
            Node::Bytes(ref bytes) => visitor.visit_borrowed_bytes(bytes),
            Node::None => visitor.visit_none(),
            Node::Some(ref value) => visitor.visit_some(self.at(value)),
            Node::Seq(ref items) => self.visit_seq(items.iter(), visitor),
            Node::U8Seq(ref bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            Node::Map(ref entries) => {
                let entries = entries.iter().map(|(key, value)| (self.at(key), self.at(value)));
                MapDeserializer::new(entries).deserialize_any(visitor)
            }
            Node::Struct(ref fields) => {
                self.visit_fields(fields.iter().map(|field| (self.names[field.name], &field.value)), visitor)
            }
            // Inside a flattened or tagged part, serde expects a variant in the shape that it has in JSON.
            Node::Variant { name, contents: None, .. } => visitor.visit_borrowed_str(self.names[name]),
            Node::Variant { name, contents: Some(ref contents), .. } => {
                self.visit_fields(iter::once((self.names[name], &**contents)), visitor)
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.node {
            Node::None | Node::Some(_) => self.deserialize_any(visitor),
            // A `serialize_with` that was written for JSON often leaves the `Some` out.
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        match self.node {
            Node::Seq(items) if items.len() < len => Err(Error::custom(
                "a field with no name was skipped, and nothing tells which; give the fields names",
            )),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        expected: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let Node::Struct(fields) = self.node else { return self.deserialize_any(visitor) };
        let named = fields.iter().map(|field| (as_expected(self.names[field.name], expected), &field.value));
        let names = named.clone().map(|(name, _)| name);
        if names.clone().eq(expected.iter().copied()) {
            // Some hand-written visitors take fields only by position.
            return self.visit_seq(named.map(|(_, value)| value), visitor);
        }
        // If the struct gets every field that it reads, no other can be one of those under another name.
        if expected.iter().all(|wanted| names.clone().any(|name| name == *wanted)) {
            iter::zip(fields, names)
                .for_each(|(field, name)| field.is_skipped.set(!expected.contains(&name)));
        }
        self.visit_fields(named, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        expected: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.node {
            Node::Variant { name, index, contents } => visitor.visit_enum(VariantReader {
                name: Some(self.names[*name]).filter(|name| expected.contains(name)),
                index: *index,
                contents: self.at(contents.as_deref().unwrap_or(&Node::Unit)),
            }),
            Node::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            _ => self.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        map identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de> for Reader<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

pub(super) struct VariantReader<'de> {
    /// `None` if the type writes a name that it does not read. The index then picks the variant.
    name: Option<&'de str>,
    index: u32,
    contents: Reader<'de>,
}

impl<'de> de::EnumAccess<'de> for VariantReader<'de> {
    type Error = Error;
    type Variant = Reader<'de>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Reader<'de>)> {
        let variant: Result<_> = match self.name {
            Some(name) => seed.deserialize(name.into_deserializer()),
            None => seed.deserialize(self.index.into_deserializer()),
        };
        Ok((variant?, self.contents))
    }
}

impl<'de> de::VariantAccess<'de> for Reader<'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        <()>::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple_struct("", len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
