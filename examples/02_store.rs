//! Writes to other ranks' memory: each rank puts its row into every rank's table.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/02_store
//! ```

use iris::prelude::*;

const COUNT: usize = 3000;

/// The element type, the tile's size and the cache modifier are fixed when the kernel is compiled.
#[iris_kernel]
fn share_row<T: Element, const BLOCK: usize>(
    row: View<T>,
    table: SymmetricMatrix<T>,
    #[comptime] cache: StoreCache,
) {
    let at = program_id() * BLOCK;
    let values = load(row.tile::<BLOCK>(at));
    let my_row = table.row(rank().index());
    for peer in ranks() {
        store(my_row.on(peer).tile::<BLOCK>(at).cache(cache), values);
    }
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let row = ctx.from_fn(COUNT, |index| (ctx.rank().index() * COUNT + index) as i32)?;
    let table = ctx.full([ctx.world_size(), COUNT], -1)?;

    share_row::launch::<i32, 512>(&ctx, COUNT.div_ceil(512), &row, &table, StoreCache::WriteThrough)?;
    // Without this, a rank would read its table while the others still write it.
    ctx.barrier()?;

    assert_eq!(table.to_vec()?, Vec::from_iter(0..table.len() as i32));
    ctx.info(format_args!("all {} rows arrived", ctx.world_size()));
    Ok(())
}
