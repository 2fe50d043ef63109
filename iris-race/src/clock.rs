//! Vector clocks that stay small however many programs there are.
//!
//! A stream's launches run in order. So for each stream a clock keeps only the number of finished launches, and a tick
//! for each program of the next launch. Clocks share structure, and a join skips what they share.
//!
//! A relaxed store orders no memory, but a program that has seen one knows that the writer's earlier waits for packets
//! are over. A clock keeps that weaker knowledge in a *twin* of each stream, so whatever passes on a clock passes it on
//! too. Streams have even numbers, and each twin has the next odd one.

use std::sync::Arc;

/// A moment in one program. `tick` starts at one, and grows with each release.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Epoch {
    pub stream: usize,
    pub launch: u64,
    pub program: u64,
    pub tick: u64,
}

impl Epoch {
    /// The first moment of the stream that is the `index`th to run anything.
    pub fn first_of_stream(index: usize) -> Self {
        Self { stream: 2 * index, launch: 0, program: 0, tick: 1 }
    }

    /// The same moment in the stream's twin.
    pub fn twin(self) -> Self {
        Self { stream: self.stream | 1, ..self }
    }
}

/// The set of epochs that happen before some point, indexed by stream.
#[derive(Clone, Default)]
pub(super) struct Clock(Option<Arc<Vec<Progress>>>);

#[derive(Clone, Default)]
struct Progress {
    finished: u64,
    /// The ticks of the first launch that has not finished.
    ticks: Ticks,
}

/// A tick for each program, in a trie.
type Ticks = Option<Arc<Node>>;

const FAN_OUT: u64 = 8;

/// Program zero is at the root, and any other `p` is program `(p - 1) / FAN_OUT` of child `(p - 1) % FAN_OUT`.
#[derive(Clone, Default)]
struct Node {
    tick: u64,
    children: [Ticks; FAN_OUT as usize],
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn progress(&self, stream: usize) -> Option<&Progress> {
        self.0.as_ref()?.get(stream)
    }

    fn progress_mut(&mut self, stream: usize) -> &mut Progress {
        let streams = Arc::make_mut(self.0.get_or_insert_default());
        if streams.len() <= stream {
            streams.resize_with(stream + 1, Progress::default);
        }
        &mut streams[stream]
    }

    /// How many of the stream's launches the clock covers completely.
    pub fn finished(&self, stream: usize) -> u64 {
        self.progress(stream).map_or(0, |progress| progress.finished)
    }

    pub fn covers(&self, epoch: Epoch) -> bool {
        let Some(progress) = self.progress(epoch.stream) else { return false };
        if progress.finished != epoch.launch {
            return progress.finished > epoch.launch;
        }
        let (mut ticks, mut program) = (&progress.ticks, epoch.program);
        while let Some(node) = ticks {
            let Some(rest) = program.checked_sub(1) else { return node.tick >= epoch.tick };
            (ticks, program) = (&node.children[(rest % FAN_OUT) as usize], rest / FAN_OUT);
        }
        false
    }

    /// Extends the clock to cover the stream's first `launches`.
    pub fn finish(&mut self, stream: usize, launches: u64) {
        if self.finished(stream) < launches {
            *self.progress_mut(stream) = Progress { finished: launches, ticks: None };
        }
    }

    /// Extends the clock to cover `epoch`.
    pub fn include(&mut self, epoch: Epoch) {
        self.finish(epoch.stream, epoch.launch);
        if self.covers(epoch) {
            return;
        }
        let mut node = Arc::make_mut(self.progress_mut(epoch.stream).ticks.get_or_insert_default());
        let mut program = epoch.program;
        while let Some(rest) = program.checked_sub(1) {
            node = Arc::make_mut(node.children[(rest % FAN_OUT) as usize].get_or_insert_default());
            program = rest / FAN_OUT;
        }
        node.tick = epoch.tick;
    }

    /// Extends the clock to cover all that `other` covers.
    pub fn join(&mut self, other: &Self) {
        let Some(theirs) = &other.0 else { return };
        if self.0.as_ref().is_none_or(|ours| Arc::ptr_eq(ours, theirs)) {
            self.0 = Some(theirs.clone());
            return;
        }
        theirs.iter().enumerate().for_each(|(stream, their)| self.join_stream(stream, their));
    }

    fn join_stream(&mut self, stream: usize, their: &Progress) {
        let joined = match self.progress(stream) {
            Some(our) if our.finished > their.finished => return,
            Some(our) if our.finished == their.finished => match join(&our.ticks, &their.ticks) {
                ticks if is_same(&ticks, &our.ticks) => return,
                ticks => ticks,
            },
            _ => their.ticks.clone(),
        };
        *self.progress_mut(stream) = Progress { finished: their.finished, ticks: joined };
    }

    /// What a relaxed store carries of this clock: all of it, but only in the streams' twins.
    pub fn twins(&self) -> Self {
        let mut carried = Self::default();
        for (stream, progress) in self.0.iter().flat_map(|streams| streams.iter().enumerate()) {
            carried.join_stream(stream | 1, progress);
        }
        carried
    }
}

fn is_same(one: &Ticks, other: &Ticks) -> bool {
    one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
}

/// The larger tick of each program. Subtrees of the arguments are reused where possible, so that later joins skip them.
fn join(ours: &Ticks, theirs: &Ticks) -> Ticks {
    let (our, their) = match (ours, theirs) {
        (Some(our), Some(their)) if !Arc::ptr_eq(our, their) => (our, their),
        (None, _) => return theirs.clone(),
        _ => return ours.clone(),
    };
    let mut joined = Node { tick: our.tick.max(their.tick), children: Default::default() };
    let (mut is_ours, mut is_theirs) = (joined.tick == our.tick, joined.tick == their.tick);
    for (index, child) in joined.children.iter_mut().enumerate() {
        *child = join(&our.children[index], &their.children[index]);
        is_ours &= is_same(child, &our.children[index]);
        is_theirs &= is_same(child, &their.children[index]);
    }
    match (is_ours, is_theirs) {
        (_, true) => theirs.clone(),
        (true, _) => ours.clone(),
        _ => Some(Arc::new(joined)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_covers_what_a_list_of_its_epochs_does() {
        let mut state = 1_u64;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        let mut clocks = vec![(Clock::default(), Vec::<Epoch>::new()); 4];
        let mut seen = Vec::new();
        for round in 0..300 {
            let (stream, launch) = (below(3) as usize, round / 100 + below(20) / 19);
            let epoch = Epoch { stream, launch, program: below(100), tick: 1 + below(4) };
            seen.push(epoch);
            let (other, other_epochs) = clocks[below(4) as usize].clone();
            let (clock, epochs) = &mut clocks[below(4) as usize];
            if below(4) == 0 {
                clock.join(&other);
                epochs.extend(other_epochs);
                epochs.sort_by_key(|e| (e.stream, e.launch, e.program, e.tick));
                epochs.dedup_by_key(|e| (e.stream, e.launch, e.program, e.tick));
            } else {
                clock.include(epoch);
                epochs.push(epoch);
            }
            for &asked in &seen {
                let is_later = |known: &Epoch| {
                    known.launch > asked.launch
                        || (known.launch, known.program) == (asked.launch, asked.program)
                            && known.tick >= asked.tick
                };
                let expected = epochs.iter().any(|known| known.stream == asked.stream && is_later(known));
                assert_eq!(clock.covers(asked), expected, "{asked:?} in round {round}");
            }
        }
    }
}
