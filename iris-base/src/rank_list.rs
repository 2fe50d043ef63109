//! Lists of ranks in messages.

/// `rank 2`, or `ranks 0, 1, 4-7`.
pub fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        short => short.iter().map(usize::to_string).collect(),
    });
    let list = runs.collect::<Vec<_>>().join(", ");
    format!("{} {list}", if ranks.len() == 1 { "rank" } else { "ranks" })
}
