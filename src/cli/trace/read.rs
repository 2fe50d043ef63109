//! Reads a trace one event at a time, since it can be larger than memory.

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
    pub ph: String,
    pub pid: u64,
    pub tid: u64,
    pub ts: f64,
    pub dur: f64,
    pub name: String,
    pub cat: String,
    pub args: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    /// The last writer was killed in the middle of a write.
    CutShort,
}

pub fn events(path: &Path, each: &mut dyn FnMut(Event)) -> Result<Ending, Box<dyn std::error::Error>> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(File::open(path)?));
    let mut trace = Trace { is_iris: false, each };
    match (json.deserialize_map(&mut trace), trace.is_iris) {
        (Ok(()), true) => Ok(Ending::Complete),
        (Err(error), true) if error.is_eof() => Ok(Ending::CutShort),
        (Err(error), is_iris) if is_iris || error.is_io() => Err(error.into()),
        (outcome, _) => {
            let detail = outcome.err().map(|error| format!(" ({error})")).unwrap_or_default();
            Err(format!("it is not a trace that Iris wrote{detail}. Run a program with IRIS_TRACE=FILE")
                .into())
        }
    }
}

struct Trace<'a> {
    is_iris: bool,
    each: &'a mut dyn FnMut(Event),
}

impl<'de> Visitor<'de> for &mut Trace<'_> {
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
            (self.each)(event);
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Trace<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, events: D) -> Result<(), D::Error> {
        events.deserialize_seq(self)
    }
}
