//! Checks the lists of members that the world's ranks give to [`Groups::group`](super::Groups::group).

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use iris::prelude::*;
use iris::{Result, WorldError};

/// Checks that `ranks` exist and differ, and that all members of a group give the same list. Every rank of the world
/// calls it, and all get the same error. A world may be large, so only the lists' hashes are gathered.
#[track_caller]
pub(super) fn check_lists(ctx: &Context, ranks: &[Rank]) -> Result<()> {
    // A list that is longer than the world has a mistake within this prefix.
    let own: Vec<usize> = ranks.iter().take(ctx.world_size() + 1).map(|rank| rank.index()).collect();
    let hashes = ctx.all_gather(BuildHasherDefault::<DefaultHasher>::new().hash_one(&own))?;

    let (rank, mut seen) = (ctx.rank().index(), HashSet::new());
    let problem = own.iter().find_map(|&member| match hashes.get(member) {
        None => Some(format!("rank {rank} lists rank {member}, but the world has {}", hashes.len())),
        Some(_) => (!seen.insert(member)).then(|| format!("rank {rank} lists rank {member} twice")),
    });
    let is_member = problem.is_none() && own.contains(&rank);
    let dissenter = own.iter().copied().find(|&member| is_member && hashes[member] != hashes[rank]);
    for (rank, verdict) in ctx.all_gather((problem, dissenter))?.into_iter().enumerate() {
        let problem = match verdict {
            (Some(problem), _) => problem,
            (None, Some(member)) => {
                let list = ctx.broadcast(own.clone(), Rank::new(rank))?;
                let theirs = ctx.broadcast(own, Rank::new(member))?;
                format!(
                    "rank {rank} lists {list:?}, but rank {member} lists {theirs:?}; members must give the same list"
                )
            }
            (None, None) => continue,
        };
        return Err(WorldError::Group { problem }.into());
    }
    Ok(())
}
