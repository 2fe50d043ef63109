//! The name and payload of a range, which the trace file and the profilers share.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::panic::Location;

use crate::log::Origin;

pub(crate) struct Annotation {
    /// Borrowed for a hook, so that NVTX can register the name once.
    pub name: Cow<'static, str>,
    pub category: &'static str,
    pub origin: Origin,
    pub grid: Option<Grid>,
    /// Empty at annotation level 0. The keys are unique, also against those of the basic payload.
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

    pub fn add_location(&mut self, location: &Location<'_>) {
        self.add("source_file", location.file().into());
        self.add("source_line", location.line().to_string());
    }

    /// `name#key=value,key=value#`, as XLA writes it, or only the name if there are no details. Separators inside the
    /// name and the values are replaced.
    pub fn to_xla_string(&self) -> String {
        let escape = |c: char| match c {
            '#' => '_',
            _ if c.is_control() => ' ',
            _ => c,
        };
        let mut text: String = self.name.chars().map(escape).collect();
        if self.details.is_empty() {
            return text;
        }
        text.push('#');
        let _ = self.origin.rank().map(|rank| write!(text, "rank={rank},"));
        let _ = self.grid.map(|grid| write!(text, "grid={grid:?},"));
        for (key, value) in &self.details {
            text.extend([key, "="]);
            text.extend(value.chars().map(|c| if c == ',' { ';' } else { escape(c) }).chain([',']));
        }
        text.pop();
        text + "#"
    }
}

/// A launch's grid, which prints as `4x2x1`.
#[derive(Clone, Copy)]
pub(crate) struct Grid(pub [u32; 3]);

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.0;
        write!(f, "{x}x{y}x{z}")
    }
}
