//! Compares a value with what is read back from its bytes.
//!
//! Order does not count: a hash map or a hash set comes back in another one, and serde writes a set as any other sequence.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde::de::{DeserializeOwned, Error as _};

use super::{Error, Node, Reader, Result, parse};

/// Fails unless the two encodings of a `T` hold the same data in all that `T` means to read.
pub(super) fn require_same<T: DeserializeOwned>(sent: &[u8], arrived: &[u8]) -> Result<()> {
    let ((sent, sent_fields), (arrived, arrived_fields)) = (digests::<T>(sent)?, digests::<T>(arrived)?);
    if sent == arrived {
        return Ok(());
    }
    let of_enums = "an untagged enum that is read as an earlier variant needs a tag";
    // A field's name comes after those of the fields that hold it.
    let changed = sent_fields.iter().rfind(|field| !arrived_fields.contains(field));
    Err(Error::custom(match changed {
        Some((name, _)) => format!(
            "it would arrive changed in `{name}`; a field that is read by another name needs \
             `#[serde(alias = {name:?})]`, one that is not to be read needs `#[serde(skip)]`, and {of_enums}"
        ),
        None => format!(
            "it would arrive changed; a field that is left out needs a default equal to its value, and {of_enums}"
        ),
    }))
}

/// The digest of the whole value, and for each name that of all fields so named.
fn digests<T: DeserializeOwned>(bytes: &[u8]) -> Result<(u64, Vec<(&str, u64)>)> {
    let (names, root) = parse(bytes)?;
    // This marks the skipped fields.
    T::deserialize(Reader { node: &root, names: &names })?;
    let mut by_name = vec![0; names.len()];
    let whole = digest(&root, &names, &mut by_name);
    Ok((whole, names.into_iter().zip(by_name).filter(|&(_, digest)| digest != 0).collect()))
}

fn digest(node: &Node, names: &[&str], by_name: &mut [u64]) -> u64 {
    let mut of = |node| digest(node, names, by_name);
    let contents = match node {
        Node::Some(value) => of(value),
        Node::Seq(items) => sum(items.iter().map(of)),
        Node::U8Seq(bytes) => sum(bytes.iter().map(hash)),
        Node::Map(entries) => sum(entries.iter().map(|(key, value)| hash((of(key), of(value))))),
        Node::Variant { name, contents, .. } => hash((names[*name], contents.as_deref().map(of))),
        Node::Struct(fields) => sum(fields.iter().filter(|field| !field.is_skipped.get()).map(|field| {
            let digest = hash((names[field.name], digest(&field.value, names, by_name)));
            by_name[field.name] = by_name[field.name].wrapping_add(digest);
            digest
        })),
        leaf => hash(postcard::to_stdvec(leaf).ok()),
    };
    hash((std::mem::discriminant(node), contents))
}

fn sum(digests: impl Iterator<Item = u64>) -> u64 {
    digests.fold(0, u64::wrapping_add)
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
