//! Shadow memory: the latest accesses to each buffer.
//!
//! Elements that were accessed together share one record. So the shadow's size follows the number of tiles that were
//! touched, and untouched memory costs nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::access::{Access, AccessSet, CurrentAccess};
use super::event::{AccessKind, Allocation, Space};
use super::flag::Flag;
use super::signal::AmbiguousWait;

/// The shadows of all ranks' buffers, keyed by where each starts.
#[derive(Default)]
pub(super) struct Memory(BTreeMap<(Space, u64), Shadow>);

pub(super) struct Shadow {
    pub range: Range<u64>,
    pub allocation: Allocation,
    /// Disjoint, and keyed by where each starts.
    spans: BTreeMap<u64, Span>,
}

/// A range of bytes that all have the same accesses.
#[derive(Clone, Default)]
struct Span {
    end: u64,
    /// The last plain write.
    write: Option<Arc<Access>>,
    since_write: AccessSet,
    flag: Option<Box<Flag>>,
}

/// The offset of a bad access, and the access that it races with. `None` means a read of unwritten memory.
type Violation = (u64, Option<Arc<Access>>);

/// A wait, an offset, and an earlier access there that only this wait orders before the current one.
type OrderedByWait<'w> = (&'w AmbiguousWait, u64, Arc<Access>);

impl Span {
    fn racing(&self, current: CurrentAccess<'_>) -> Option<Arc<Access>> {
        let write = self.write.as_ref().filter(|write| !current.follows(write));
        write.or_else(|| self.since_write.racing(current)).cloned()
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

    /// Stops reporting reads of unwritten elements in the buffers that exist now.
    pub fn assume_written(&mut self) {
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

    /// Checks an access to `run`, and records it. Unless it is a plain write, `visit` gets each span's offset and flag.
    ///
    /// Returns the earlier accesses that only one of `waits` orders before it.
    pub fn access<'w>(
        &mut self,
        run: Range<u64>,
        current: CurrentAccess<'_>,
        waits: &'w [AmbiguousWait],
        mut visit: impl FnMut(u64, &mut Option<Box<Flag>>),
    ) -> Result<Vec<OrderedByWait<'w>>, Violation> {
        let (kind, mut offset, mut dependences) = (current.access.kind, run.start, Vec::new());
        let must_be_written = kind.reads() && !self.allocation.is_written;
        while offset < run.end {
            let span = self.span_from(offset, run.end);
            let earlier = span.racing(current);
            if earlier.is_some() || must_be_written && span.write.is_none() && span.flag.is_none() {
                return Err((offset, earlier));
            }
            for wait in waits {
                let earlier = span.racing(CurrentAccess { clock: &wait.certain, ..current });
                dependences.extend(earlier.map(|earlier| (wait, offset, earlier)));
            }
            let start = std::mem::replace(&mut offset, span.end);
            if kind == AccessKind::Write {
                self.spans.remove(&start);
            } else {
                span.since_write.add(current);
                visit(start, &mut span.flag);
            }
        }
        if kind == AccessKind::Write {
            self.write(run, current.access);
        }
        Ok(dependences)
    }

    /// Records a plain write to a range that has no spans. Adjacent writes of one loop merge into one span.
    fn write(&mut self, run: Range<u64>, access: &Arc<Access>) {
        if let Some((_, before)) = self.spans.range_mut(..run.start).next_back()
            && before.end == run.start
            && before.write.as_ref().is_some_and(|write| Arc::ptr_eq(write, access))
            && before.since_write.is_empty()
        {
            before.end = run.end;
            return;
        }
        self.spans.insert(run.start, Span { end: run.end, write: Some(access.clone()), ..Span::default() });
    }

    /// The span that starts at `start` and ends no later than `limit`. It is split off another or created, if need be.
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
