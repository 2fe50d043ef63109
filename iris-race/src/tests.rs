//! The checker against a model that forgets nothing, on random executions.

use std::ops::Range;
use std::panic::Location;

use iris_ir::ir::{Ordering, Scope};

use super::checker::Checker;
use super::event::{
    AccessEvent, AccessKind, Action, Allocation, Atomic, AtomicValue, ClockOwner, Effect, Event, Id, Space,
    Work,
};

const BYTES: usize = 8;
const SPACE: Space = Space { rank: 0, is_heap: true };
const SCOPES: [Scope; 4] = [Scope::Program, Scope::Device, Scope::System, Scope::System];
const ORDERINGS: [Ordering; 4] = [Ordering::Relaxed, Ordering::Acquire, Ordering::Release, Ordering::AcqRel];

/// A bit for each access that is known to have happened.
type Known = u128;

/// What is released at the device scope of ranks 0 and 1, and at system scope.
type Released = [Known; 3];

#[derive(Clone, Copy, Default)]
struct Program {
    known: Known,
    /// At device scope and at system scope.
    fenced: [Known; 2],
    found: [Known; 2],
    has_finished: bool,
}

#[derive(Default)]
struct Stream {
    known: Known,
    launch: Option<(Id, [Program; 3])>,
}

#[derive(Default)]
struct Model {
    /// Two for each of two ranks.
    streams: [Stream; 4],
    accesses: Vec<(usize, AccessKind, Range<usize>)>,
    flags: [Released; BYTES],
}

/// How many of device scope and system scope lie within `scope`.
fn reach(scope: Scope) -> usize {
    SCOPES.iter().position(|other| *other == scope).unwrap()
}

impl Model {
    fn races(&self, known: Known, rank: usize, kind: AccessKind, bytes: &Range<usize>) -> bool {
        self.accesses.iter().enumerate().any(|(number, (other_rank, other, other_bytes))| {
            let needed = if rank == *other_rank { 1 } else { 2 };
            let are_atomic =
                [kind, *other].iter().all(|kind| kind.scope().is_some_and(|scope| reach(scope) >= needed));
            let overlap = bytes.start < other_bytes.end && other_bytes.start < bytes.end;
            overlap && (kind.may_write() || other.may_write()) && !are_atomic && known >> number & 1 == 0
        })
    }

    fn access(&mut self, program: &mut Program, rank: usize, kind: AccessKind, bytes: Range<usize>) {
        program.known |= 1 << self.accesses.len();
        self.accesses.push((rank, kind, bytes.clone()));
        let before = program.known;
        for flag in &mut self.flags[bytes] {
            if !kind.reads() {
                *flag = Released::default();
            }
            let AccessKind::Atomic(Atomic { effect, ordering, scope }) = kind else { continue };
            let offered = [0, flag[rank], flag[rank] | flag[2]];
            let acquired = if ordering.acquires() { offered[reach(scope)] } else { 0 };
            program.known |= acquired;
            (0..2).for_each(|level| program.found[level] |= offered[reach(scope).min(level + 1)]);
            if matches!(effect, Effect::Store | Effect::Update) {
                for (level, to) in [rank, 2].into_iter().enumerate().take(reach(scope)) {
                    flag[to] |= if ordering.releases() { before | acquired } else { program.fenced[level] };
                }
            }
        }
    }
}

/// Runs one random execution on both the model and the checker, and returns whether it ended in a race.
fn agree(seed: u64) -> bool {
    let mut state = seed;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let (mut model, mut checker) = (Model::default(), Checker::default());
    let allocation = Allocation::of::<u8>("bytes", None, Location::caller()).written();
    let mut post = |event| checker.apply(event).is_err();
    post(Event::Allocate { space: SPACE, range: 0..BYTES as u64, allocation });
    let id = |stream: usize, number: usize| Id { rank: stream / 2, number: number as u64 };
    let (streams, first_racing) = (1 + below(4), below(60));

    for turn in 4..1500 {
        let (stream, number) = (below(streams) * 3 % 4, below(3));
        let Some((launch, mut programs)) = model.streams[stream].launch else {
            let other = below(4);
            model.streams[stream].known |= model.streams[other].known;
            let [from, to] = [other, stream].map(|stream| ClockOwner::Stream(id(stream, stream)));
            post(Event::Order { from, to });
            let (launch, known) = (id(stream, turn), model.streams[stream].known);
            model.streams[stream].launch = Some((launch, [Program { known, ..Program::default() }; 3]));
            post(Event::Begin { launch, stream: id(stream, stream), work: Work::Copy });
            continue;
        };
        let (program, rank) = (&mut programs[number], stream / 2);
        let (ordering, scope) = (ORDERINGS[below(4)], SCOPES[below(4)]);
        let action = match below(16) {
            _ if program.has_finished => continue,
            0 => {
                program.has_finished = true;
                Action::Finish
            }
            1..=3 => {
                for level in 0..reach(scope) {
                    program.known |= if ordering.acquires() { program.found[level] } else { 0 };
                }
                if ordering.releases() {
                    program.fenced[..reach(scope)].fill(program.known);
                }
                Action::Fence(ordering, scope)
            }
            choice => {
                let effect =
                    [Effect::Load, Effect::Store, Effect::Update, Effect::Update, Effect::Miss][below(5)];
                let (kind, start) = match choice {
                    4..=7 => (AccessKind::Read, below(BYTES - 1)),
                    8..=10 => (AccessKind::Write, below(BYTES - 1)),
                    _ => (AccessKind::Atomic(Atomic { effect, ordering, scope }), BYTES - 1 - below(2)),
                };
                let bytes = start..(start + 1 + below(3)).min(BYTES);
                let races = model.races(program.known, rank, kind, &bytes);
                if races && model.accesses.len() < first_racing {
                    continue;
                }
                let runs = Vec::from_iter(Some(bytes.start as u64..bytes.end as u64));
                let site = Location::caller().into();
                let action = Action::Access(AccessEvent {
                    space: SPACE,
                    runs,
                    kind,
                    value: AtomicValue::Unknown,
                    site,
                });
                assert_eq!(
                    post(Event::Action { launch, program: number as u64, action }),
                    races,
                    "seed {seed}"
                );
                if races || model.accesses.len() == Known::BITS as usize {
                    return races;
                }
                model.access(program, rank, kind, bytes);
                model.streams[stream].launch = Some((launch, programs));
                continue;
            }
        };
        post(Event::Action { launch, program: number as u64, action });
        model.streams[stream].launch = Some((launch, programs));
        if programs.iter().all(|program| program.has_finished) {
            let known = programs.iter().fold(0, |known, program| known | program.known);
            model.streams[stream] = Stream { known, launch: None };
            post(Event::End { launch });
        }
    }
    false
}

#[test]
fn the_checker_finds_the_first_race_and_no_other() {
    let raced = (0..2000).filter(|seed| agree(*seed)).count();
    assert!(raced > 1000, "only {raced} executions raced");
}
