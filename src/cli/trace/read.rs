//! Reads a trace one event at a time, since a trace can be larger than memory.

use std::fmt;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use iris::timeline::FORMAT_VERSION;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// An event of the Trace Event Format. Times are in microseconds.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    /// The phase: `B` and `E` begin and end a range, `X` is a whole range, `i` an instant and `M` metadata.
    pub ph: String,
    pub pid: u64,
    pub tid: u64,
    pub ts: f64,
    pub dur: f64,
    pub name: String,
    pub cat: String,
    pub args: Value,
}

#[derive(PartialEq)]
pub enum Ending {
    Complete,
    /// The last writer was killed in the middle of a write.
    Truncated,
}

pub fn for_each_event(path: &Path, on_event: &mut dyn FnMut(Event)) -> super::Result<Ending> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(File::open(path)?));
    let mut trace = TraceVisitor { is_iris: false, on_event };
    match (json.deserialize_map(&mut trace), trace.is_iris) {
        (Ok(()), true) => Ok(Ending::Complete),
        (Err(error), true) if error.is_eof() => Ok(Ending::Truncated),
        (Err(error), is_iris) if is_iris || error.is_io() => Err(error.into()),
        (outcome, _) => {
            let detail = outcome.err().map(|error| format!(" ({error})")).unwrap_or_default();
            Err(format!("it is not a trace that Iris wrote{detail}. Run a program with IRIS_TRACE=FILE"))?
        }
    }
}

/// Visits both the file's top-level object and its array of events.
struct TraceVisitor<'a> {
    is_iris: bool,
    on_event: &'a mut dyn FnMut(Event),
}

impl<'de> Visitor<'de> for &mut TraceVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with an array of `traceEvents`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "metadata" => {
                    let version = map.next_value::<Value>()?["iris_trace_version"].take();
                    self.is_iris = !version.is_null();
                    if self.is_iris && version != FORMAT_VERSION {
                        return Err(A::Error::custom(format!(
                            "this command reads version {FORMAT_VERSION}, so use the Iris that wrote version {version}"
                        )));
                    }
                }
                "traceEvents" => map.next_value_seed(&mut *self)?,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            (self.on_event)(event);
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut TraceVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, events: D) -> Result<(), D::Error> {
        events.deserialize_seq(self)
    }
}
