//! The latest accesses to each buffer. Elements that were accessed together share one record, so its size follows
//! the number of tiles touched, and is nothing for memory that is not.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::access::{Access, Accesses, Now};
use super::event::{Allocation, Kind, Space};
use super::flag::Flag;
use super::signal::{Doubt, Take};

/// Every buffer of every rank, by where it starts.
#[derive(Default)]
pub(super) struct Memory(BTreeMap<(Space, u64), Shadow>);

pub(super) struct Shadow {
    pub range: Range<u64>,
    pub allocation: Allocation,
    /// By their starts. They do not overlap.
    spans: BTreeMap<u64, Span>,
}

/// Bytes that have all been accessed alike.
#[derive(Clone, Default)]
struct Span {
    end: u64,
    /// The last plain write.
    write: Option<Arc<Access>>,
    since: Accesses,
    flag: Option<Box<Flag>>,
}

/// What is wrong with an access.
pub(super) struct Problem {
    pub offset: u64,
    /// The access that it races with, or `None` if it reads what nobody wrote.
    pub earlier: Option<Arc<Access>>,
}

impl Span {
    fn racing(&self, now: Now<'_>) -> Option<Arc<Access>> {
        self.write.as_ref().filter(|write| !now.follows(write)).or_else(|| self.since.racing(now)).cloned()
    }
}

impl Memory {
    pub fn allocate(&mut self, space: Space, range: Range<u64>, allocation: Allocation) {
        if range.is_empty() {
            return;
        }
        let start = self.find(space, range.start).map_or(range.start, |shadow| shadow.range.start);
        self.0.extract_if((space, start)..(space, range.end), |_, _| true).for_each(drop);
        self.0.insert((space, range.start), Shadow { range, allocation, spans: BTreeMap::new() });
    }

    /// Lets any element of today's buffers be read.
    pub fn excuse_unwritten(&mut self) {
        self.0.values_mut().for_each(|shadow| shadow.allocation.is_written = true);
    }

    pub fn find(&mut self, space: Space, offset: u64) -> Option<&mut Shadow> {
        let ((found, _), shadow) = self.0.range_mut(..=(space, offset)).next_back()?;
        (*found == space && offset < shadow.range.end).then_some(shadow)
    }
}

impl Shadow {
    pub fn flag(&self, offset: u64) -> Option<&Flag> {
        self.spans.range(..=offset).next_back().filter(|(_, span)| offset < span.end)?.1.flag.as_deref()
    }

    /// Checks an access to `run`, and records it. Unless it is a plain write, `visit` gets each span's flag.
    /// What it would race with, but for the signals that one of `doubts` took, is added to `reliances`.
    pub fn access(
        &mut self,
        run: Range<u64>,
        now: Now<'_>,
        (doubts, reliances): (&[Doubt], &mut Vec<(Take, Problem)>),
        visit: &mut dyn FnMut(&mut Option<Box<Flag>>),
    ) -> Result<(), Problem> {
        let (kind, mut offset) = (now.access.kind, run.start);
        let must_be_written = kind.reads() && !self.allocation.is_written;
        while offset < run.end {
            let span = self.span_from(offset, run.end);
            let earlier = span.racing(now);
            if earlier.is_some() || must_be_written && span.write.is_none() && span.flag.is_none() {
                return Err(Problem { offset, earlier });
            }
            for Doubt { take, certain, .. } in doubts {
                if let earlier @ Some(_) = span.racing(Now { clock: certain, ..now }) {
                    reliances.push((take.clone(), Problem { offset, earlier }));
                }
            }
            if kind != Kind::Write {
                span.since.add(now);
                visit(&mut span.flag);
            }
            let start = std::mem::replace(&mut offset, span.end);
            if kind == Kind::Write {
                self.spans.remove(&start);
            }
        }
        if kind == Kind::Write {
            self.write(run, now.access);
        }
        Ok(())
    }

    /// Records a plain write where there is no span. A loop that writes element after element makes only one.
    fn write(&mut self, run: Range<u64>, access: &Arc<Access>) {
        if let Some((_, before)) = self.spans.range_mut(..run.start).next_back()
            && before.end == run.start
            && before.write.as_ref().is_some_and(|write| Arc::ptr_eq(write, access))
            && before.since.is_empty()
        {
            before.end = run.end;
            return;
        }
        self.spans.insert(run.start, Span { end: run.end, write: Some(access.clone()), ..Span::default() });
    }

    /// The span that starts at `start` and ends by `limit`, which is cut out of another or made new if need be.
    fn span_from(&mut self, start: u64, limit: u64) -> &mut Span {
        let span = match self.spans.range_mut(..=start).next_back() {
            Some((&found, span)) if found == start && span.end <= limit => None,
            Some((&found, span)) if start < span.end => {
                let part = span.clone();
                if found < start {
                    span.end = start;
                }
                if limit < part.end {
                    self.spans.insert(limit, part.clone());
                }
                Some(Span { end: part.end.min(limit), ..part })
            }
            _ => {
                let end = self.spans.range(start..limit).next().map_or(limit, |(next, _)| *next);
                Some(Span { end, ..Span::default() })
            }
        };
        let entry = self.spans.entry(start).or_default();
        if let Some(span) = span {
            *entry = span;
        }
        entry
    }
}
