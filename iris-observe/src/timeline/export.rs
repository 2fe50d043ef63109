//! Turns events into lines of the Trace Event Format. Each rank is a process there, with a track for each host
//! thread and as many tracks for its kernels as it takes to keep their events from overlapping.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use iris_ir::abi::{MAX_RANKS, MAX_WORLD_SIZE};
use serde::Serialize;

use super::annotation::Annotation;
use super::recorder::{Buffer, DeviceEvent, Event};
use crate::log::Origin;

/// Above the number of every host thread, so that kernels come last.
const FIRST_KERNEL_TRACK: u32 = 1_000_000;

/// Past this many ranks the exporter forgets them all, and names again those that are still there.
const REMEMBERED_RANKS: usize = 4096;

#[derive(Default)]
pub(super) struct Exporter {
    ranks: HashMap<Origin, Tracks>,
    text: Json,
    /// In a world of several hosts, this one's name and what to add to its times.
    pub host: Option<(String, i64)>,
}

struct Tracks {
    pid: u32,
    clock_offset: i64,
    named_threads: Vec<u32>,
    /// When the last event on each kernel track ends.
    busy_until: Vec<u64>,
}

impl Exporter {
    pub fn lines(&mut self, buffer: &Buffer, events: &[(Origin, Event)]) -> &[u8] {
        let out = &mut self.text;
        out.0.clear();
        if self.ranks.len() > REMEMBERED_RANKS {
            self.ranks.clear();
        }
        for run in events.chunk_by(|a, b| a.0 == b.0) {
            let origin = run[0].0;
            let tracks =
                self.ranks.entry(origin).or_insert_with(|| Tracks::new(origin, self.host.as_ref(), out));
            for (_, event) in run {
                match event {
                    Event::Begin { at, annotation } => {
                        begin(tracks.on_thread(buffer, "B", *at, out), annotation)
                    }
                    Event::End { at } => tracks.on_thread(buffer, "E", *at, out),
                    Event::Error { at, message } => {
                        mark(tracks.on_thread(buffer, "i", *at, out), "error", "message", message)
                    }
                    Event::Dropped { at, count } => {
                        mark(tracks.on_thread(buffer, "i", *at, out), "dropped", "count", count)
                    }
                    Event::Device(event) => tracks.in_kernel(event, out),
                }
                .close();
            }
        }
        &out.0
    }
}

impl Tracks {
    fn new(origin: Origin, host: Option<&(String, i64)>, out: &mut Json) -> Self {
        // Perfetto takes 31 bits. Ranks sort in order, and worlds keep apart.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(origin.world);
        let world = 1 + hash as u32 % ((i32::MAX as u32 - MAX_WORLD_SIZE as u32) / MAX_RANKS as u32);
        let pid = origin.rank().map_or(1, |rank| world * MAX_RANKS as u32 + rank as u32);
        out.open("M", pid, 0).field("name", "process_name").raw(r#","args":{"name":"#);
        out.value(&format!("rank {origin}"))
            .field("rank", &origin.rank())
            .field("world_size", &origin.world_size());
        if let Some((name, _)) = host {
            out.field("host", name);
        }
        out.field("world", &format!("{:016x}", origin.world)).raw("}").close();
        let clock_offset = host.map_or(0, |&(_, offset)| offset);
        Self { pid, clock_offset, named_threads: Vec::new(), busy_until: Vec::new() }
    }

    fn name_track(&self, tid: u32, name: &str, out: &mut Json) {
        out.open("M", self.pid, tid).field("name", "thread_name");
        out.raw(r#","args":{"name":"#).value(name).raw("}").close();
    }

    fn on_thread<'a>(&mut self, buffer: &Buffer, phase: &str, at: u64, out: &'a mut Json) -> &'a mut Json {
        if let Err(place) = self.named_threads.binary_search(&buffer.thread) {
            self.named_threads.insert(place, buffer.thread);
            self.name_track(buffer.thread, buffer.thread_name.as_deref().unwrap_or("host"), out);
        }
        out.open(phase, self.pid, buffer.thread).time("ts", at.wrapping_add_signed(self.clock_offset))
    }

    fn in_kernel<'a>(&mut self, event: &DeviceEvent, out: &'a mut Json) -> &'a mut Json {
        // Long enough to hold the end of an arrow.
        let end = event.end.max(event.start + 2);
        let track = self.busy_until.iter().position(|&until| until <= event.start).unwrap_or_else(|| {
            self.name_track(FIRST_KERNEL_TRACK + self.busy_until.len() as u32, "kernels", out);
            self.busy_until.push(0);
            self.busy_until.len() - 1
        });
        self.busy_until[track] = end;
        let tid = FIRST_KERNEL_TRACK + track as u32;

        out.open("X", self.pid, tid)
            .time("ts", event.start.wrapping_add_signed(self.clock_offset))
            .time("dur", end - event.start);
        out.field("name", event.operation.name()).field("cat", "kernel");
        out.raw(r#","args":{"kernel":"#).value(event.kernel).field("program", &event.program);
        out.field("source_file", &event.location.file).field("source_line", &event.location.line);
        out.field("bytes", &event.bytes);
        if let Some((peer, offset)) = event.place {
            out.field("peer", &peer).field("heap_offset", &offset);
        }
        if let Some(value) = event.value {
            out.field("value", &value);
        }
        out.raw("}")
    }
}

fn begin<'a>(out: &'a mut Json, annotation: &Annotation) -> &'a mut Json {
    out.field("name", &annotation.name).field("cat", annotation.category);
    out.raw(r#","args":{"rank":"#).value(&annotation.origin.rank());
    if let Some(grid) = annotation.grid {
        out.field("grid", &grid.0);
    }
    for (key, value) in &annotation.details {
        out.raw(",").value(key).raw(":");
        // As a number, where that loses nothing, so that queries can compare it.
        let is_integer =
            value.parse::<i64>().is_ok_and(|n| n.unsigned_abs() < 1 << 53 && n.to_string() == *value);
        if is_integer {
            out.raw(value)
        } else {
            out.value(value)
        };
    }
    if !annotation.details.is_empty() {
        out.field("annotation", &annotation.parseable());
    }
    out.raw("}")
}

fn mark<'a>(out: &'a mut Json, name: &str, key: &str, value: &impl Serialize) -> &'a mut Json {
    out.field("s", "t").field("name", name).field("cat", "mark");
    out.raw(r#","args":{"#).value(key).raw(":").value(value).raw("}")
}

/// JSON under construction. Writes to a `Vec` cannot fail.
#[derive(Default)]
pub(super) struct Json(pub Vec<u8>);

impl Json {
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
        let _ = serde_json::to_writer(&mut self.0, value);
        self
    }

    fn key(&mut self, key: &'static str) -> &mut Self {
        self.raw(",\"").raw(key).raw("\":")
    }

    pub fn field(&mut self, key: &'static str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.key(key).value(value)
    }

    /// In microseconds, with every nanosecond.
    pub fn time(&mut self, key: &'static str, nanoseconds: u64) -> &mut Self {
        self.key(key).value(&(nanoseconds / 1000));
        let digit = |weight: u64| b'0' + (nanoseconds / weight % 10) as u8;
        self.0.extend([b'.', digit(100), digit(10), digit(1)]);
        self
    }
}
