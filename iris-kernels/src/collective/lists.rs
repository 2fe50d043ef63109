//! Checks that the lists of ranks which the whole world has given make groups.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use iris::prelude::*;
use iris::{Result, WorldError};

/// Collective. Every rank gets the same error. Only hashes of the lists are gathered, since a world may be large.
#[track_caller]
pub(super) fn check_lists(ctx: &Context, ranks: &[Rank]) -> Result<()> {
    let own: Vec<usize> = ranks.iter().take(ctx.world_size() + 1).map(|rank| rank.index()).collect();
    let mut hasher = DefaultHasher::new();
    own.hash(&mut hasher);
    let hashes = ctx.all_gather(hasher.finish())?;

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
