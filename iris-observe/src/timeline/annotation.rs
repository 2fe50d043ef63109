//! What a range says about itself, whoever takes it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use crate::log::{Grid, Origin};

/// A range's name and payload.
pub struct Annotation {
    /// Borrowed for Iris's hooks, whose names profilers convert only once.
    pub name: Cow<'static, str>,
    pub category: &'static str,
    pub origin: Origin,
    pub grid: Option<Grid>,
    /// Empty at level 0. The keys differ from each other, and from those of the basic payload.
    pub details: Vec<(Cow<'static, str>, String)>,
}

impl Annotation {
    /// Adds a detail, unless its value is empty. A key that is taken gains an underscore.
    pub fn add(&mut self, key: &'static str, value: String) {
        let mut key = Cow::Borrowed(key);
        while matches!(&*key, "rank" | "grid" | "annotation")
            || self.details.iter().any(|(taken, _)| *taken == key)
        {
            key.to_mut().push('_');
        }
        if !value.is_empty() {
            self.details.push((key, value));
        }
    }

    /// `name#key=value,key=value#`, as XLA writes it. No text can end a part early.
    pub fn parseable(&self) -> String {
        let mut text: String = plain(&self.name).collect();
        let mut separator = '#';
        let basic = [
            ("rank", self.origin.rank().map(|rank| rank.to_string())),
            ("grid", self.grid.map(|grid| format!("{grid:?}"))),
        ];
        let basic = basic.iter().filter_map(|(key, value)| Some((*key, value.as_ref()?)));
        for (key, value) in basic.chain(self.details.iter().map(|(key, value)| (&**key, value))) {
            let _ = write!(text, "{separator}{key}=");
            text.extend(plain(value).map(|c| if c == ',' { ';' } else { c }));
            separator = ',';
        }
        if separator == ',' {
            text.push('#');
        }
        text
    }
}

/// `text` on one line, and with no `#`.
pub(super) fn plain(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|c| match c {
        '#' => '_',
        c if c.is_control() => ' ',
        c => c,
    })
}

/// `text` as a C string.
pub(super) fn terminated(text: &str) -> Vec<u8> {
    text.bytes().map(|byte| if byte == 0 { b' ' } else { byte }).chain([0]).collect()
}

/// What a profiler makes once for each name.
pub(super) struct Memo<K, V>(Mutex<HashMap<K, V>>);

impl<K: Eq + Hash, V: Copy> Memo<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, key: K, make: impl FnOnce(&K) -> V) -> V {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert_with_key(make)
    }
}
