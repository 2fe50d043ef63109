//! Adds up a trace's events, world by world.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use iris::compiler::abi::MAX_WORLD_SIZE;
use iris::log::Module;

use super::read::{Ending, Event};

const LINES_SHOWN: usize = 20;

#[derive(Default)]
pub struct Summary {
    /// In the order in which they appear.
    worlds: Vec<World>,
    world_by_id: HashMap<String, usize>,
    /// The world and the rank of each process of the trace.
    places: HashMap<u64, (usize, usize)>,
}

#[derive(Default)]
struct World {
    ranks: Vec<Rank>,
    /// The first and the last time.
    span: Option<(f64, f64)>,
    /// By sender and receiver.
    bytes: BTreeMap<(usize, usize), u64>,
    waits: BTreeMap<String, Waits>,
    dropped: u64,
}

#[derive(Default)]
struct Rank {
    is_traced: bool,
    /// Each thread's open ranges, outermost first.
    open: BTreeMap<u64, Vec<Event>>,
    /// When it was in a wait, a barrier or a collective. They can overlap.
    held_up: Vec<(f64, f64)>,
    first_error: Option<String>,
}

#[derive(Default)]
struct Waits {
    count: u64,
    total: f64,
    longest: f64,
    longest_rank: usize,
}

impl Summary {
    pub fn add(&mut self, event: Event) {
        if event.ph == "M" {
            self.add_process(&event);
        } else if let Some(&(world, rank)) = self.places.get(&event.pid) {
            self.worlds[world].add(rank, event);
        }
    }

    fn add_process(&mut self, event: &Event) -> Option<()> {
        let number = |key| event.args[key].as_u64().map(|number| number as usize);
        let size = number("world_size").filter(|&size| size <= MAX_WORLD_SIZE)?;
        let rank = number("rank").filter(|&rank| rank < size)?;
        let id = format!("{}/{size}", event.args["world"]);
        let world = *self.world_by_id.entry(id).or_insert_with(|| {
            self.worlds
                .push(World { ranks: (0..size).map(|_| Rank::default()).collect(), ..World::default() });
            self.worlds.len() - 1
        });
        self.worlds[world].ranks[rank].is_traced = true;
        self.places.insert(event.pid, (world, rank));
        Some(())
    }

    pub fn print(self, out: &mut dyn Write, ending: Ending) -> io::Result<()> {
        if ending == Ending::CutShort {
            writeln!(out, "The file ends in the middle of a write. This is what comes before.\n")?;
        }
        let count = self.worlds.len();
        if count == 0 {
            writeln!(out, "No rank recorded anything.")?;
        }
        for (index, mut world) in self.worlds.into_iter().enumerate() {
            let (start, end) = world.span.unwrap_or_default();
            let gap = if index == 0 { "" } else { "\n" };
            let ranks = if world.ranks.len() == 1 { "rank" } else { "ranks" };
            writeln!(
                out,
                "{gap}World {} of {count}: {} {ranks}, {}",
                index + 1,
                world.ranks.len(),
                time(end - start)
            )?;
            world.print_trouble(out, end)?;
            world.print_bytes(out)?;
            world.print_waits(out)?;
            world.print_straggler(out)?;
        }
        Ok(())
    }
}

impl World {
    fn add(&mut self, rank: usize, event: Event) {
        let end = event.ts + event.dur;
        self.span =
            Some(self.span.map_or((event.ts, end), |(first, last)| (first.min(event.ts), last.max(end))));
        let number = |key| event.args[key].as_u64();
        match (&*event.ph, &*event.name) {
            ("B", _) => self.ranks[rank].open.entry(event.tid).or_default().push(event),
            ("E", _) => {
                if let Some(begin) = self.ranks[rank].open.get_mut(&event.tid).and_then(Vec::pop) {
                    self.close(rank, &begin, event.ts);
                }
            }
            ("X", "wait") => self.add_wait(rank, &event, end),
            ("X", name @ ("put" | "get")) => {
                if let Some((peer, bytes)) = number("peer").zip(number("bytes")) {
                    let pair = if name == "put" { (rank, peer as usize) } else { (peer as usize, rank) };
                    let total = self.bytes.entry(pair).or_default();
                    *total = total.saturating_add(bytes);
                }
            }
            ("i", "dropped") => self.dropped = self.dropped.saturating_add(number("count").unwrap_or(0)),
            ("i", "error") => {
                self.ranks[rank]
                    .first_error
                    .get_or_insert(text(event.args["message"].as_str().unwrap_or("")));
            }
            _ => {}
        }
    }

    fn close(&mut self, rank: usize, begin: &Event, end: f64) {
        if begin.cat == Module::Collective.name() {
            self.add_wait(rank, begin, end);
        } else if begin.cat == Module::Heap.name() {
            // An allocation waits for every rank too.
            self.ranks[rank].held_up.push((begin.ts, end));
        } else if begin.cat == Module::Compile.name() {
            // The calls around a compile were not waiting during it, so they count from that much later.
            for outer in self.ranks[rank].open.get_mut(&begin.tid).into_iter().flatten() {
                outer.ts += end - begin.ts;
            }
        }
    }

    fn add_wait(&mut self, rank: usize, event: &Event, end: f64) {
        self.ranks[rank].held_up.push((event.ts, end));
        let waits = self.waits.entry(describe(event)).or_default();
        waits.count += 1;
        waits.total += end - event.ts;
        if end - event.ts >= waits.longest {
            (waits.longest, waits.longest_rank) = (end - event.ts, rank);
        }
    }

    /// Also closes the ranges that never ended, at `end`.
    fn print_trouble(&mut self, out: &mut dyn Write, end: f64) -> io::Result<()> {
        for rank in 0..self.ranks.len() {
            if !self.ranks[rank].is_traced {
                writeln!(out, "  rank {rank} recorded nothing")?;
            }
            if let Some(error) = &self.ranks[rank].first_error {
                writeln!(out, "  rank {rank} failed: {error}")?;
            }
            for begin in std::mem::take(&mut self.ranks[rank].open).into_values().flatten() {
                writeln!(out, "  rank {rank} never left {}", describe(&begin))?;
                self.close(rank, &begin, end);
            }
        }
        if self.dropped != 0 {
            writeln!(out, "  kernels dropped {} records, so the figures below may be too low", self.dropped)?;
        }
        Ok(())
    }

    fn print_bytes(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(most) = self.bytes.values().max() else {
            return writeln!(
                out,
                "\nNo put or get was recorded. IRIS_TRACE_ANNOTATION_LEVEL=1 records them."
            );
        };
        let width = most.to_string().len().max(6) + 2;
        write!(out, "\nBytes put or got\n{:10}", "")?;
        (0..self.ranks.len()).try_for_each(|to| write!(out, "{:>width$}", format!("to {to}")))?;
        for from in 0..self.ranks.len() {
            write!(out, "\n  from {from:<3}")?;
            for to in 0..self.ranks.len() {
                write!(out, "{:>width$}", self.bytes.get(&(from, to)).unwrap_or(&0))?;
            }
        }
        writeln!(out)
    }

    fn print_waits(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.waits.is_empty() {
            return writeln!(out, "\nNo wait was recorded.");
        }
        let mut waits: Vec<_> = self.waits.iter().collect();
        waits.sort_by(|(_, a), (_, b)| b.total.total_cmp(&a.total));
        writeln!(
            out,
            "\nTime spent in waits, barriers and collectives\n{:>12}{:>9}{:>12}{:>9}  where",
            "total", "count", "longest", "on rank"
        )?;
        for (place, Waits { count, total, longest, longest_rank }) in waits.iter().take(LINES_SHOWN) {
            writeln!(out, "{:>12}{count:>9}{:>12}{longest_rank:>9}  {place}", time(*total), time(*longest))?;
        }
        if waits.len() > LINES_SHOWN {
            writeln!(out, "  and {} more lines", waits.len() - LINES_SHOWN)?;
        }
        Ok(())
    }

    /// The others wait for the straggler, so it is the rank that waits least.
    fn print_straggler(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut waited: Vec<_> = self.ranks.iter_mut().map(Rank::time_held_up).zip(0..).collect();
        waited.sort_by(|a, b| a.0.total_cmp(&b.0));
        match &waited[..] {
            [(least, rank), others @ ..] if others.iter().any(|(time, _)| time > least) => {
                let mean = others.iter().map(|(time, _)| time).sum::<f64>() / others.len() as f64;
                let (least, mean) = (time(*least), time(mean));
                writeln!(
                    out,
                    "\nStraggler: rank {rank}. It waited {least}, and the others {mean} on average."
                )
            }
            _ => writeln!(out, "\nStraggler: none."),
        }
    }
}

impl Rank {
    fn time_held_up(&mut self) -> f64 {
        self.held_up.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut total, mut reached) = (0.0, f64::MIN);
        for &(start, end) in &self.held_up {
            total += (end - start.max(reached)).max(0.0);
            reached = reached.max(end);
        }
        total
    }
}

fn describe(event: &Event) -> String {
    let mut words = event.name.clone();
    if let (Some(kernel), "X") = (event.args["kernel"].as_str(), &*event.ph) {
        words += &format!(" in {kernel}");
    }
    if let Some(file) = event.args["source_file"].as_str() {
        words += &format!(" at {file}:{}", event.args["source_line"]);
    }
    text(&words)
}

/// Keeps what the trace says on one line, and away from the terminal's controls.
fn text(raw: &str) -> String {
    raw.replace(char::is_control, " ")
}

fn time(microseconds: f64) -> String {
    format!("{:.1?}", Duration::try_from_secs_f64(microseconds / 1e6).unwrap_or_default())
}
