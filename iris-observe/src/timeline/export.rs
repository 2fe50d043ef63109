//! Turns events into lines of the Trace Event Format.
//!
//! Each rank is a process in the trace. It has a track for each host thread, and as many kernel tracks as it takes to
//! keep its kernels' events from overlapping.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use iris_ir::abi::{MAX_RANKS, MAX_WORLD_SIZE};
use iris_ir::instrument::Sample;
use serde::Serialize;

use super::annotation::Annotation;
use super::recorder::{Event, KernelEvent, ThreadBuffer};
use crate::log::{self, Origin};

/// Higher than any host thread's id, so that the kernel tracks sort last.
const FIRST_KERNEL_TRACK: u32 = 1_000_000;

/// Past this many ranks the exporter forgets them all, and names a rank's tracks again at its next event.
const MAX_REMEMBERED_RANKS: usize = 4096;

#[derive(Default)]
pub(super) struct Exporter {
    ranks: HashMap<Origin, Tracks>,
    text: Json,
    /// In a world of several hosts: this host's name, and the offset to add to its times.
    pub host: Option<(String, i64)>,
}

/// The tracks of one rank.
struct Tracks {
    pid: u32,
    clock_offset: i64,
    /// Sorted.
    named_threads: Vec<u32>,
    /// When the last event on each kernel track ends.
    busy_until: Vec<u64>,
}

impl Exporter {
    /// The lines for events that `thread` recorded.
    pub fn lines(&mut self, thread: &ThreadBuffer, events: &[(Origin, Event)]) -> &[u8] {
        let out = &mut self.text;
        out.0.clear();
        if self.ranks.len() > MAX_REMEMBERED_RANKS {
            self.ranks.clear();
        }
        for run in events.chunk_by(|a, b| a.0 == b.0) {
            let origin = run[0].0;
            let tracks =
                self.ranks.entry(origin).or_insert_with(|| Tracks::new(origin, self.host.as_ref(), out));
            for (_, event) in run {
                match event {
                    Event::Begin { at, annotation } => begin(tracks.open(thread, "B", *at, out), annotation),
                    Event::End { at } => tracks.open(thread, "E", *at, out).close(),
                    Event::Mark { at, name, key, value } => {
                        tracks.open(thread, "i", *at, out).field("s", "t").field("name", name);
                        out.field("cat", "mark").args(key, value).close_args();
                    }
                    Event::Kernel(event) => tracks.add_kernel_event(event, out),
                }
            }
        }
        &out.0
    }
}

impl Tracks {
    fn new(origin: Origin, host: Option<&(String, i64)>, out: &mut Json) -> Self {
        // Perfetto takes process ids of 31 bits. A world's ranks get consecutive ids, from a hash of the world.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(log::world_id(origin));
        let world = 1 + hash as u32 % ((i32::MAX as u32 - MAX_WORLD_SIZE as u32) / MAX_RANKS as u32);
        let pid = origin.rank().map_or(1, |rank| world * MAX_RANKS as u32 + rank as u32);
        out.open("M", pid, 0).field("name", "process_name").args("name", &format!("rank {origin}"));
        out.field("rank", &origin.rank()).field("world_size", &origin.world_size());
        out.optional("host", host.map(|(name, _)| name));
        out.field("world", &format!("{:016x}", log::world_id(origin))).close_args();
        let clock_offset = host.map_or(0, |&(_, offset)| offset);
        Self { pid, clock_offset, named_threads: Vec::new(), busy_until: Vec::new() }
    }

    fn name_track(&self, tid: u32, name: &str, out: &mut Json) {
        out.open("M", self.pid, tid).field("name", "thread_name").args("name", name).close_args();
    }

    /// Opens an event on a host thread's track.
    fn open<'a>(&mut self, thread: &ThreadBuffer, phase: &str, at: u64, out: &'a mut Json) -> &'a mut Json {
        if let Err(index) = self.named_threads.binary_search(&thread.id) {
            self.named_threads.insert(index, thread.id);
            self.name_track(thread.id, &thread.name, out);
        }
        out.open(phase, self.pid, thread.id).time("ts", at.wrapping_add_signed(self.clock_offset))
    }

    fn add_kernel_event(&mut self, event: &KernelEvent, out: &mut Json) {
        let Sample { operation, location, times: [start, end], bytes, value, .. } = event.sample;
        // An event lasts at least 2 ns, so that an arrow from a signal to a wait can end inside it.
        let end = end.max(start + 2);
        let track = self.busy_until.iter().position(|&until| until <= start).unwrap_or_else(|| {
            self.name_track(FIRST_KERNEL_TRACK + self.busy_until.len() as u32, "kernels", out);
            self.busy_until.push(0);
            self.busy_until.len() - 1
        });
        self.busy_until[track] = end;

        out.open("X", self.pid, FIRST_KERNEL_TRACK + track as u32);
        out.time("ts", start.wrapping_add_signed(self.clock_offset)).time("dur", end - start);
        out.field("name", operation.name()).field("cat", "kernel");
        out.args("kernel", event.kernel).field("program", &event.program);
        out.field("source_file", &location.file).field("source_line", &location.line).field("bytes", &bytes);
        let (peer, offset) = event.target.unzip();
        out.optional("peer", peer).optional("heap_offset", offset).optional("value", value).close_args();
    }
}

fn begin(out: &mut Json, annotation: &Annotation) {
    out.field("name", &annotation.name).field("cat", annotation.category);
    out.args("rank", &annotation.origin.rank()).optional("grid", annotation.grid.map(|grid| grid.0));
    for (key, value) in &annotation.details {
        out.raw(",").value(key).raw(":");
        // An integer that an `f64` holds exactly is written as a number, so that queries can compare it.
        match value.parse::<i64>() {
            Ok(number) if number.unsigned_abs() < 1 << 53 && number.to_string() == *value => out.raw(value),
            _ => out.value(value),
        };
    }
    out.optional("annotation", (!annotation.details.is_empty()).then(|| annotation.to_xla_string()));
    out.close_args();
}

/// Lines of a trace under construction. They are written by hand because serde cannot print a time's fixed decimals.
#[derive(Default)]
pub(super) struct Json(pub Vec<u8>);

impl Json {
    /// Starts an event's line.
    pub fn open(&mut self, phase: &str, pid: u32, tid: u32) -> &mut Self {
        self.raw(r#",{"ph":""#).raw(phase).raw("\"").field("pid", &pid).field("tid", &tid)
    }

    pub fn close(&mut self) {
        self.raw("}\n");
    }

    fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        // Writing to a `Vec` cannot fail.
        let _ = serde_json::to_writer(&mut self.0, value);
        self
    }

    /// `key` must need no escapes.
    pub fn field(&mut self, key: &'static str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.raw(",\"").raw(key).raw("\":").value(value)
    }

    fn optional(&mut self, key: &'static str, value: Option<impl Serialize>) -> &mut Self {
        if let Some(value) = value { self.field(key, &value) } else { self }
    }

    /// Starts the event's `args` object with its first field.
    fn args(&mut self, key: &'static str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.raw(r#","args":{""#).raw(key).raw("\":").value(value)
    }

    fn close_args(&mut self) {
        self.raw("}").close();
    }

    /// Writes a time in microseconds, always with three decimals.
    pub fn time(&mut self, key: &'static str, nanoseconds: u64) -> &mut Self {
        self.field(key, &(nanoseconds / 1000));
        let digit = |weight: u64| b'0' + (nanoseconds / weight % 10) as u8;
        self.0.extend([b'.', digit(100), digit(10), digit(1)]);
        self
    }
}
