//! The transport that the collectives between hosts are made of.

use iris::AsSpan;
use iris::prelude::*;

use crate::job::{init, run};
use crate::support::program;

#[test]
fn data_crosses_directly_or_staged_and_channels_keep_apart() {
    let program = program(|| {
        let ctx = init()?;
        let (first, second, stream) = (ctx.network().unwrap(), ctx.network().unwrap(), ctx.default_stream());
        let (own, peer) = (ctx.rank().index(), Rank::new(1 - ctx.rank().index()));
        for len in [0, 1, 300_001] {
            let src = ctx.from_fn(len, |index| (2 * index + own) as u32)?;
            let (dst, mut plain) = (ctx.full(len, u32::MAX)?, vec![u32::MAX; len]);
            // SAFETY: the vector is not touched until its transfer has ended.
            let foreign = unsafe { ctx.foreign(plain.as_mut_ptr(), len) };
            let note = second.receive_bytes(1, peer, 0)?;
            // SAFETY: the buffers outlive the waits.
            let transfers = unsafe {
                [
                    first.receive(stream, dst.span()?, peer, 0)?,
                    first.receive(stream, foreign.span()?, peer, 0)?,
                    first.send(stream, src.span()?, peer, 0)?,
                    first.send(stream, src.span()?, peer, 0)?,
                ]
            };
            second.wait(second.send_bytes(&[own as u8], peer, 0)?, &"a note")?;
            assert_eq!(second.wait(note, &"a note")?, [peer.index() as u8]);
            transfers.into_iter().try_for_each(|transfer| first.wait(transfer, &"a swap").map(drop))?;
            let expected = Vec::from_iter((0..len).map(|index| (2 * index + peer.index()) as u32));
            assert!(dst.to_vec()? == expected && plain == expected, "{len} elements");
        }
        ctx.barrier()
    });
    for device in ["IRIS_DEVICE=cpu", "IRIS_DEVICE=reference"] {
        run(&program, "1+1", &[device]).succeeds(&[]);
    }
}

#[test]
fn a_gpu_stages_through_pinned_memory_that_is_used_again() {
    let program = program(|| {
        let ctx = init()?;
        let (network, stream) = (ctx.network().unwrap(), ctx.default_stream());
        let (own, peer) = (ctx.rank().index(), Rank::new(1 - ctx.rank().index()));
        for round in 0..5 {
            let values =
                |rank: usize| Vec::from_iter((0..100_000).map(|index| (index + round * rank) as u32));
            let (src, dst) = (ctx.from_slice(&values(own))?, ctx.zeros::<u32>(100_000)?);
            // SAFETY: the buffer outlives the wait.
            let receive = unsafe { network.receive(stream, dst.span()?, peer, 0) }?;
            // SAFETY: the buffer outlives the wait.
            network.wait(unsafe { network.send(stream, src.span()?, peer, 0) }?, &"a swap")?;
            network.wait(receive, &"a swap")?;
            assert!(dst.to_vec()? == values(peer.index()), "round {round}");
        }
        ctx.barrier()
    });
    let mock = format!("LD_LIBRARY_PATH={}", crate::devices::DRIVER.display());
    let ended = run(&program, "1+1", &[&mock, "IRIS_DEVICE=cuda", "VIRTUAL_GPU_TRACE=1"]).succeeds(&[]);
    let pinned = (ended.stdout + &ended.stderr).matches("cuMemHostAlloc").count();
    assert_eq!(pinned, 2 * 3, "each rank pins its status, and one block for each direction");
}

#[test]
fn a_message_of_another_length_is_an_error() {
    let program = program(|| {
        let ctx = init()?;
        let (network, sent) = (ctx.network().unwrap(), std::env::var("SENT").unwrap().parse().unwrap());
        let transfer = match ctx.rank().index() {
            0 => network.send_bytes(&vec![0; sent], Rank::new(1), 0)?,
            _ => network.receive_bytes(8, Rank::new(0), 0)?,
        };
        network.wait(transfer, &"a note")?;
        ctx.barrier()
    });
    run(&program, "1+1", &["SENT=7"]).fails(&["8 bytes were expected from rank 0, which sent 7"]);
    run(&program, "1+1", &["SENT=9"]).fails(&["8 bytes were expected from rank 0, which sent more"]);
}
