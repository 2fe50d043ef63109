//! Where a program is in its grid.

use iris_ir::ir::{Op, Query, Scalar};
use iris_macros::{builtin, primitive};

use crate::reference::Program;
use crate::stage::staged;

/// This program's number along the grid's first axis.
#[builtin]
pub fn program_id() -> usize {
    query(Query::ProgramId(0))
}

/// This program's number along each of the grid's three axes.
#[builtin]
pub fn program_ids() -> (usize, usize, usize) {
    (program_id(), query(Query::ProgramId(1)), query(Query::ProgramId(2)))
}

/// The number of programs along the grid's first axis.
#[builtin]
pub fn program_count() -> usize {
    query(Query::ProgramCount(0))
}

/// The number of programs along each of the grid's three axes.
#[builtin]
pub fn program_counts() -> (usize, usize, usize) {
    (program_count(), query(Query::ProgramCount(1)), query(Query::ProgramCount(2)))
}

#[primitive]
pub(super) fn query(query: Query) -> usize {
    staged!(|recorder| {
        let answer = recorder.builder.value(Op::Query(query), Scalar::U64);
        recorder.mark_non_negative(answer);
        answer
    });
    let program = Program::current();
    match query {
        Query::ProgramId(axis) => program.id[usize::from(axis)] as usize,
        Query::ProgramCount(axis) => program.grid[usize::from(axis)] as usize,
        Query::Rank => program.environment().rank as usize,
        Query::WorldSize => program.environment().world_size as usize,
    }
}
